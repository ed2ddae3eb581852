"""Integrations. Each imports its package, so nothing here is imported until it is used."""
