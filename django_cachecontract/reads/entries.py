"""Makes an entry from a raw value, whether that came from the database or from Redis."""

from __future__ import annotations

import random
from collections.abc import Sequence
from math import log
from typing import Any

from .. import clock
from ..backends.memory import Entry, size_of
from ..conf import on_reset
from .scoped_cache import KeyAndId, ScopedCache

#: In bytes: an entry with its place in a partition, and one dependency key.
_ENTRY_SIZE, _DEPENDENCY_KEY_SIZE = 900, 56
#: Of its own, so that a program's seeded sequence isn't disturbed.
_random = random.Random()
on_reset(_random.seed)  # Or forked workers would all refresh an entry at the same moment.


def new_entry(
    cache: ScopedCache,
    key: KeyAndId,
    raw: Any,
    depends_on: Sequence[bytes],
    sequence: int,
    fresh_as_of: float = clock.NEVER,
) -> Entry:
    """An entry that lacks only its lifetime."""
    entry, bound = Entry(), cache.bound
    copy = bound.source.prepare(raw)
    entry.label, (entry.key, entry.id) = bound.contract.label, key
    entry.raw, entry.hits = raw, 0
    entry.copy, entry.absent = copy or _nothing, copy is None
    entry.dependency_keys = tuple(depends_on)
    entry.sequence, entry.fresh_as_of = sequence, fresh_as_of
    entry.size = (
        _ENTRY_SIZE
        + len(depends_on) * _DEPENDENCY_KEY_SIZE
        + size_of(entry.key + cache.vary)
        + size_of(raw)
        + bound.source.prepared_bytes(raw, entry.copy)
    )
    return entry


def ttl_of(cache: ScopedCache, entry: Entry) -> float:
    terms = cache.bound.terms
    return terms.negative_ttl if entry.absent else terms.ttl


def jittered(ttl: float) -> float:
    """Downwards only, since ``ttl`` is a bound too."""
    return ttl * (1 - 0.1 * _random.random())


def set_expiry(entry: Entry, expires: float, load_seconds: float) -> None:
    """Also draws when this process refreshes it: the slower the load, the earlier (XFetch)."""
    left = expires - clock.now()
    lead = (load_seconds + 0.01 * left) * (1 - log(1 - _random.random()))
    entry.expires, entry.refresh_at = expires, expires - min(lead, left / 2)


def _nothing() -> None:
    return None
