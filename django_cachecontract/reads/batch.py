"""The state of one read that couldn't be answered from memory at once."""

from __future__ import annotations

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .. import clock
from ..backends.connection_state import ConnectionState
from ..backends.memory import Entry
from ..context import current_scope
from ..planning.dependency_keys import is_purge
from ..planning.plans import Key
from .flights import Flight
from .footprint import footprint
from .scoped_cache import ScopedCache
from .sources import Request

#: Of its own, so that a program's seeded sequence isn't disturbed.
_random = random.Random()


@dataclass(slots=True)
class KeyLookup:
    key: Key
    id: Key
    #: What memory held, whether or not it still holds.
    previous: Entry | None = None
    #: ``previous`` still holds, and is only being refreshed early.
    refreshing: bool = False
    reason: str = "cold"
    redis_key: bytes = b""
    leased: bool = False
    #: The other owners that its lease has been seen with.
    holders: tuple[int, ...] = ()
    flight: Flight | None = None
    entry: Entry | None = None
    outcome: str = ""
    #: Why nothing that is computed from the result may be cached.
    unfit: str | None = None

    def land(self, entry: Entry | None) -> None:
        if flight := self.flight:
            self.flight = None
            flight.land(entry)


class BatchRead:
    def __init__(self, scoped_cache: ScopedCache, state: ConnectionState) -> None:
        self.scoped_cache, self.state = scoped_cache, state
        self.bound = bound = scoped_cache.bound
        self.contract, self.follower = bound.contract, bound.follower
        self.events = bound.counts.events
        self.request = Request(state.connection, scoped_cache.tenant, scoped_cache.vary)

    def prove(self) -> bool:
        """Whether the cache may be trusted. Does the scope's freshness check if that is due."""
        scoped_cache, bound = self.scoped_cache, self.bound
        return (
            bound.database.prove(self.state, scoped_cache.sequence, scoped_cache.max_stale)
            and bound.database.follower is self.follower
        )

    def dependency_keys_of(self, wanted: KeyLookup) -> list[bytes]:
        return self.scoped_cache.dependency_keys_for(self.request.connection, wanted.key, wanted.id)

    def is_usable(self, entry: Entry) -> bool:
        """For a scope that has its proof."""
        return (
            clock.now() < entry.expires
            and self.scoped_cache.holds(entry)
            and self.state.dependency_keys.isdisjoint(entry.dependency_keys)
        )

    def answer(self, wanted: KeyLookup, entry: Entry, outcome: str, reason: str = "") -> None:
        wanted.entry, wanted.outcome = entry, outcome
        wanted.reason = reason or wanted.reason
        fresh_as_of = (
            self.follower.fresh_as_of
        )  # First: a later proof may come with a later invalidation.
        if outcome in ("memo", "process", "redis") and self.scoped_cache.holds(entry):
            entry.fresh_as_of = max(entry.fresh_as_of, fresh_as_of)
        wanted.land(entry if wanted.unfit is None else None)

    def fall_back(self, wanted: KeyLookup, *, may_be_stale: bool, reason: str) -> bool:
        """Answer with the previous value, if it still holds or may be served stale."""
        entry, scoped_cache = wanted.previous, self.scoped_cache
        if entry is None:
            return False
        now = clock.now()
        if (
            wanted.refreshing
            and self.is_usable(entry)
            and self.follower.is_within(scoped_cache.max_stale)
        ):
            entry.refresh_at = (now + entry.expires) / 2
            self.answer(wanted, entry, "process")
            return True
        age, scope = now - entry.fresh_as_of, current_scope.get()
        if not (
            may_be_stale
            and age < scoped_cache.max_stale
            and now < entry.expires + scoped_cache.max_stale * (not self.contract.changes_with_time)
            and scoped_cache.invalidations.spared(
                filter(is_purge, entry.dependency_keys), entry.sequence
            )
            and not (scope and scope.wrote_any(entry.dependency_keys))
            and self.state.dependency_keys.isdisjoint(entry.dependency_keys)
        ):
            return False
        counts = self.bound.counts
        counts.worst_stale = max(counts.worst_stale, age)
        wanted.unfit = "stale"
        self.answer(wanted, entry, "stale", reason)
        return True

    def new_entry(
        self,
        wanted: KeyLookup,
        raw: Any,
        names: Sequence[bytes],
        *,
        sequence: int,
        fresh_as_of: float,
    ) -> Entry:
        """An entry that lacks only its lifetime."""
        entry = Entry()
        copy = self.bound.source.prepare(raw)
        entry.label, entry.key, entry.raw, entry.hits = self.contract.label, wanted.key, raw, 0
        entry.copy, entry.absent = copy or _nothing, copy is None
        entry.dependency_keys, entry.sequence, entry.fresh_as_of = (
            tuple(names),
            sequence,
            fresh_as_of,
        )
        entry.size = footprint(entry, self.bound.source, self.scoped_cache.vary)
        return entry

    def ttl_of(self, entry: Entry) -> float:
        return self.contract.negative_ttl if entry.absent else self.contract.ttl

    def lifetime(self, entry: Entry) -> float:
        """Jittered downwards only, since ``ttl`` is a bound too."""
        return self.ttl_of(entry) * (1 - 0.1 * _random.random())

    def set_expiry(self, entry: Entry, expires: float, load_seconds: float) -> None:
        # XFetch, drawn once per process: the slower the load, the earlier somebody refreshes.
        left = expires - clock.now()
        lead = (load_seconds + 0.01 * left) * (1 + _random.expovariate(1))
        entry.expires, entry.refresh_at = expires, expires - min(lead, left / 2)


def _nothing() -> None:
    return None
