"""Packages that real sites use, each at its ordinary job on a cached model."""
