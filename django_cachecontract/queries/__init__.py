"""Caches the ORM queries that nobody rewrote, for models that have ``CachedQueries``.

``activation`` and ``blocks`` decide when. ``evaluation`` answers a queryset, with what ``repeats``
and ``shapes`` have learned of it. ``source`` is the way into the read path.
"""

from __future__ import annotations

from functools import partial

from ..freshness.database import add_watch_source
from .activation import block_for, cached_queries
from .watching import declared_watches

__all__ = ["block_for", "cached_queries", "ready"]

_watches_with_triggers = partial(declared_watches, outside_writers=True)


def ready() -> None:
    add_watch_source(declared_watches)
    add_watch_source(_watches_with_triggers, outside_writers=True)
