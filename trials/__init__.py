"""Tries the package on other people's sites, unpatched. See docs/real-sites.md."""
