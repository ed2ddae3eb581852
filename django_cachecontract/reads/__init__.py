"""The read path: ``reader`` finds hits, ``lookup`` proves them, and ``fill`` handles misses."""
