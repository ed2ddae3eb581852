"""Folds counters inside a test, where nothing commits and no worker runs."""

from math import inf

from django.db import DEFAULT_DB_ALIAS

from ..counters import folding
from ..freshness.database import open_database


def fold_counters(*, using: str = DEFAULT_DB_ALIAS) -> int:
    """Add every counter's waiting steps to its column. Returns how many steps."""
    return folding.fold(*open_database(using), folding.When.NOW, inf)
