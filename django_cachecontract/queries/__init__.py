"""Caches the ORM queries that nobody rewrote, for models that have ``CachedQueries``.

``activation`` and ``blocks`` decide when. ``evaluation`` answers a queryset, with what ``repeats``
and ``shapes`` have learned of it. ``source`` is the way into the read path.
"""

from .decorator import cached_queries

__all__ = ["cached_queries"]
