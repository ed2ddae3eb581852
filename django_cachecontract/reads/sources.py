"""Moved to ``rows``."""

from .rows import RowSource, Unshared

__all__ = ["RowSource", "Unshared"]
