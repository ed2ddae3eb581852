"""Pure functions from a query, or a write, to the dependency keys that connect the two."""
