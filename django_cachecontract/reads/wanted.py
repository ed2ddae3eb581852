"""The state of one read that couldn't be answered from memory at once."""

from __future__ import annotations

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .. import clock
from ..context import current_scope
from ..declarations.changes import is_purge
from ..declarations.plans import Key
from ..stores.memory import Entry
from ..stores.transactions import Transaction
from .access import Access
from .flights import Flight
from .footprint import footprint
from .sources import Request

#: Of its own, so that a program's seeded sequence isn't disturbed.
_random = random.Random()


@dataclass(slots=True)
class Wanted:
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


class Reading:
    def __init__(self, access: Access, transaction: Transaction) -> None:
        self.access, self.transaction = access, transaction
        self.binding = binding = access.binding
        self.contract, self.follower = binding.contract, binding.follower
        self.events = binding.counts.events
        self.request = Request(transaction.connection, access.tenant, access.vary)

    def prove(self) -> bool:
        """Whether the cache may be trusted. Does the scope's freshness check if that is due."""
        access, binding = self.access, self.binding
        return (
            binding.database.prove(self.transaction, access.ticket, access.max_stale)
            and binding.database.follower is self.follower
        )

    def names_of(self, wanted: Wanted) -> list[bytes]:
        return self.access.names_for(self.request.connection, wanted.key, wanted.id)

    def is_usable(self, entry: Entry) -> bool:
        """For a scope that has its proof."""
        return (
            clock.now() < entry.expires
            and self.access.holds(entry)
            and self.transaction.names.isdisjoint(entry.names)
        )

    def answer(self, wanted: Wanted, entry: Entry, outcome: str, reason: str = "") -> None:
        wanted.entry, wanted.outcome = entry, outcome
        wanted.reason = reason or wanted.reason
        proof = self.follower.proof  # First: a later proof may come with a later invalidation.
        if outcome in ("memo", "process", "redis") and self.access.holds(entry):
            entry.proof = max(entry.proof, proof)
        wanted.land(entry if wanted.unfit is None else None)

    def fall_back(self, wanted: Wanted, *, may_be_stale: bool, reason: str) -> bool:
        """Answer with the previous value, if it still holds or may be served stale."""
        entry, access = wanted.previous, self.access
        if entry is None:
            return False
        now = clock.now()
        if (
            wanted.refreshing
            and self.is_usable(entry)
            and self.follower.is_within(access.max_stale)
        ):
            entry.refresh_at = (now + entry.expires) / 2
            self.answer(wanted, entry, "process")
            return True
        age, scope = now - entry.proof, current_scope.get()
        if not (
            may_be_stale
            and age < access.max_stale
            and now < entry.expires + access.max_stale * (not self.contract.changes_with_time)
            and access.invalidations.spared(filter(is_purge, entry.names), entry.tick)
            and not (scope and scope.wrote_any(entry.names))
            and self.transaction.names.isdisjoint(entry.names)
        ):
            return False
        counts = self.binding.counts
        counts.worst_stale = max(counts.worst_stale, age)
        wanted.unfit = "stale"
        self.answer(wanted, entry, "stale", reason)
        return True

    def new_entry(
        self, wanted: Wanted, raw: Any, names: Sequence[bytes], *, tick: int, proof: float
    ) -> Entry:
        """An entry that lacks only its lifetime."""
        entry = Entry()
        copy = self.binding.source.prepare(raw)
        entry.label, entry.key, entry.raw, entry.hits = self.contract.label, wanted.key, raw, 0
        entry.copy, entry.absent = copy or _nothing, copy is None
        entry.names, entry.tick, entry.proof = tuple(names), tick, proof
        entry.size = footprint(entry, self.binding.source, self.access.vary)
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
