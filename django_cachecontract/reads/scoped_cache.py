"""A scope's way into one contract for one tenant, and the test that every hit passes."""

from __future__ import annotations

from collections.abc import Hashable
from math import inf
from typing import Any

from .. import clock
from ..backends.connection_state import uncommitted
from ..backends.memory import NO_PARTITION, Entry, memory
from ..compat.connections import Connection
from ..context import Scope, current_scope
from ..planning.dependency_keys import canonical, purge_key
from ..planning.plans import Key
from . import codec
from .bound_contract import ON, BoundContract

#: Keys per look at the clock, per Redis round trip and per query.
CHUNK = 500


class ScopedCache:
    """Everything that a hit needs, gathered once per scope, contract and tenant."""

    __slots__ = (
        "bound",
        "counts",
        "follower",
        "fresh_as_of",
        "invalidations",
        "max_stale",
        "memo",
        "memo_is_whole",
        "mode",
        "now",
        "oldest",
        "outcomes",
        "partition",
        "partition_name",
        "prefix",
        "seconds",
        "sequence",
        "tenant",
        "vary",
    )  # fmt: skip

    def __init__(
        self, scope: Scope, bound: BoundContract, tenant: object, vary: tuple[str, ...]
    ) -> None:
        # Not the scope itself: in a cycle, evicted entries would wait for the garbage collector.
        self.sequence, self.tenant, self.vary = scope.sequence, tenant, vary
        self.memo: dict[Hashable, Entry] = {}
        self.memo_is_whole = True
        #: The earliest time at which any value that this scope was given was known to be current.
        self.oldest = inf
        self.now = self.fresh_as_of = clock.NEVER
        #: Outcomes other than memory hits, with their reasons: ``("miss", "cold")``.
        self.outcomes: set[tuple[str, str]] | None = None
        #: Time spent in reads that needed more than memory.
        self.seconds = 0.0
        self.bind(bound)

    def bind(self, bound: BoundContract) -> None:
        self.bound = bound
        self.follower = follower = bound.follower
        self.invalidations = follower.invalidations
        self.counts = bound.counts
        self.max_stale = bound.contract.max_stale
        plain = not (bound.obstacle or bound.catalog.switches)
        self.mode = ON if plain else bound.mode_for(self.tenant)
        self.prefix = (bound.local_prefix, self.vary) if self.vary else bound.local_prefix
        self.partition_name = (bound.schema if bound.per_schema else None, canonical(self.tenant))
        self.partition = memory().partitions.get(self.partition_name, NO_PARTITION)
        self.partition.used = self.sequence

    def get_ready(self, first: Hashable, may_block: bool) -> bool:
        """Do the freshness check if Redis can. Returns whether memory can be trusted just now."""
        follower, bound = self.follower, self.bound
        if follower.synced < self.sequence:
            if may_block and self.lacks_only_a_check(first):
                follower.catch_up_with_ledger()
            if follower.synced < self.sequence:
                return False
        fresh_as_of, self.now = follower.fresh_as_of, clock.now()
        if self.now - fresh_as_of >= self.max_stale or self.mode is not ON:
            return False
        if fresh_as_of != self.fresh_as_of:
            # An ageing watermark is renewed at a first read, before anyone has to wait for it.
            if self.oldest == inf and self.now - fresh_as_of >= self.max_stale / 2:
                return False
            self.fresh_as_of, self.oldest = fresh_as_of, min(fresh_as_of, self.oldest)
        return bound.revision == bound.catalog.revision

    def lacks_only_a_check(self, first: Hashable) -> bool:
        """With nothing in memory, the fetch from Redis does the freshness check on its way."""
        return (
            self.follower.synced < self.sequence
            and self.mode is ON
            and (self.prefix, first) in self.partition.entries
        )

    def hits(
        self, wanted: list[tuple[Key, Key]], may_block: bool
    ) -> tuple[dict[Any, Any], list[tuple[Key, Key]]]:
        """Copies of the values that can be served as they are, and the other keys."""
        found: dict[Any, Any] = {}
        missing: list[tuple[Key, Key]] = []
        hit = self.hit
        for start in range(0, len(wanted), CHUNK):
            if not self.get_ready(wanted[start][1], may_block):
                return found, missing + wanted[start:]
            for key, key_id in wanted[start : start + CHUNK]:
                entry = hit(key_id)
                if entry is None:
                    missing.append((key, key_id))
                elif not entry.absent:
                    found[key[0] if len(key) == 1 else key] = entry.copy()
        return found, missing

    def hit(self, key_id: Hashable) -> Entry | None:
        """The entry, if it can be served as it is. For use straight after ``get_ready()``."""
        fresh_as_of, remembered = self.fresh_as_of, self.memo.get(key_id)
        entry = remembered or self.partition.entries.get((self.prefix, key_id))
        if entry is None or self.now >= entry.refresh_at:
            return None
        if entry.sequence != self.invalidations.sequence and not self.holds(entry):
            return None
        if uncommitted:
            for names in list(uncommitted.values()):
                if not names.isdisjoint(entry.dependency_keys):
                    return None
        if fresh_as_of > entry.fresh_as_of:
            entry.fresh_as_of = fresh_as_of
        if remembered:
            self.counts.memo += 1
        else:
            self.counts.process += 1
            entry.hits += 1
            self.remember(key_id, entry)
        return entry

    def holds(self, entry: Entry) -> bool:
        """Whether no invalidation that this process has heard of touches the entry."""
        sequence = self.invalidations.sequence
        if not self.invalidations.spared(entry.dependency_keys, entry.sequence):
            return False
        entry.sequence = sequence
        return True

    def remember(self, key_id: Hashable, entry: Entry) -> None:
        scope = current_scope.get()
        if scope and scope.memo_room > entry.size:
            scope.memo_room -= entry.size
            self.memo[key_id] = entry
        else:
            self.memo.pop(key_id, None)
            self.memo_is_whole = False

    def in_memory(self, key_id: Hashable) -> Entry | None:
        self.partition = memory().partitions.get(self.partition_name, NO_PARTITION)
        return self.partition.entries.get((self.prefix, key_id))

    def keep_in_memory(self, key_id: Hashable, entry: Entry) -> None:
        self.partition = memory().put(self.partition_name, (self.prefix, key_id), entry)

    def dependency_keys_for(self, connection: Connection, key: Key, key_id: Key) -> list[bytes]:
        """What an entry depends on that its key alone shows."""
        bound = self.bound
        parameters = bound.plan.parameters(connection, self.tenant, key)
        purges, watched = bound.tenant_keys(self.tenant, parameters[0])
        names = [*purges, purge_key(bound.contract.label, self.tenant, key_id), *watched]
        for pinned in bound.plan.dependencies.pinned:
            if len(pinned.parameters) > 1 and pinned.parameters[0] != 0:
                names += pinned.names(parameters)[1:]
            elif any(pinned.parameters):
                names.append(pinned.exact_key(parameters))
        return names

    def origin(self, key: Key) -> tuple[object, Key] | None:
        return (self.tenant, key) if self.bound.contract.may_store_keys else None

    def redis_key(self, key_id: Key) -> bytes:
        bound = self.bound
        assert bound.follower.ledger
        digest = codec.digest(
            bound.prefix + ascii((self.partition_name, self.vary, key_id)).encode()
        )
        return b"%s%s:%s" % (
            bound.follower.ledger.entry_prefix,
            bound.contract.label.encode(),
            digest.hex().encode(),
        )
