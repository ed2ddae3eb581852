"""Reaches redis-py through a cache alias."""

from __future__ import annotations

from typing import Any

from django.core.cache import caches
from django.core.cache.backends.redis import RedisCache


def primary_client(alias: str, url: str) -> Any:
    """The redis-py client that the alias's backend makes for its first server, at ``url``."""
    # Not caches[alias]: Django closes that after each request, which a wrong option would fail.
    backend: Any = caches.create_connection(alias)
    if isinstance(backend, RedisCache):
        return backend._cache.get_client(write=True)
    return backend.client.connection_factory.connect(url)
