"""A scope's way into one contract for one tenant, and the test that every hit passes."""

from __future__ import annotations

from collections.abc import Hashable
from math import inf
from typing import Any

from .. import clock
from ..context import Scope, current_scope
from ..declarations.changes import canonical, purge_name
from ..declarations.plans import Key
from ..internals.connections import Connection
from ..stores.memory import NO_SHELF, Entry, memory
from ..stores.transactions import uncommitted
from . import codec
from .binding import ON, Binding

#: Keys per look at the clock, per Redis round trip and per query.
CHUNK = 500


class Access:
    """Everything that a hit needs, gathered once per scope, contract and tenant."""

    __slots__ = (
        "binding", "counts", "follower", "invalidations", "max_stale", "memo", "memo_is_whole",
        "mode", "now", "oldest", "outcomes", "prefix", "proof", "seconds", "shelf", "shelf_name",
        "tenant", "ticket", "vary",
    )  # fmt: skip

    def __init__(
        self, scope: Scope, binding: Binding, tenant: object, vary: tuple[str, ...]
    ) -> None:
        # Not the scope itself: in a cycle, evicted entries would wait for the garbage collector.
        self.ticket, self.tenant, self.vary = scope.ticket, tenant, vary
        self.memo: dict[Hashable, Entry] = {}
        self.memo_is_whole = True
        #: The earliest time at which any value that this scope was given was known to be current.
        self.oldest = inf
        self.now = self.proof = clock.NEVER
        #: Outcomes other than memory hits, with their reasons: ``("miss", "cold")``.
        self.outcomes: set[tuple[str, str]] | None = None
        #: Time spent in reads that needed more than memory.
        self.seconds = 0.0
        self.bind(binding)

    def bind(self, binding: Binding) -> None:
        self.binding = binding
        self.follower = follower = binding.follower
        self.invalidations = follower.invalidations
        self.counts = binding.counts
        self.max_stale = binding.contract.max_stale
        plain = not (binding.obstacle or binding.catalog.switches)
        self.mode = ON if plain else binding.mode_for(self.tenant)
        self.prefix = (binding.local_prefix, self.vary) if self.vary else binding.local_prefix
        self.shelf_name = (binding.schema if binding.per_schema else None, canonical(self.tenant))
        self.shelf = memory().shelves.get(self.shelf_name, NO_SHELF)
        self.shelf.used = self.ticket

    def get_ready(self, first: Hashable, may_block: bool) -> bool:
        """Do the freshness check if Redis can. Returns whether memory can be trusted just now."""
        follower, binding = self.follower, self.binding
        if follower.synced < self.ticket:
            if may_block and self.lacks_only_a_check(first):
                follower.catch_up_with_ledger()
            if follower.synced < self.ticket:
                return False
        proof, self.now = follower.proof, clock.now()
        if self.now - proof >= self.max_stale or self.mode is not ON:
            return False
        if proof != self.proof:
            # An ageing watermark is renewed at a first read, before anyone has to wait for it.
            if self.oldest == inf and self.now - proof >= self.max_stale / 2:
                return False
            self.proof, self.oldest = proof, min(proof, self.oldest)
        return binding.edition == binding.catalog.edition

    def lacks_only_a_check(self, first: Hashable) -> bool:
        """With nothing in memory, the fetch from Redis does the freshness check on its way."""
        return (
            self.follower.synced < self.ticket
            and self.mode is ON
            and (self.prefix, first) in self.shelf.entries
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
        proof, remembered = self.proof, self.memo.get(key_id)
        entry = remembered or self.shelf.entries.get((self.prefix, key_id))
        if entry is None or self.now >= entry.refresh_at:
            return None
        if entry.tick != self.invalidations.tick and not self.holds(entry):
            return None
        if uncommitted:
            for names in list(uncommitted.values()):
                if not names.isdisjoint(entry.names):
                    return None
        if proof > entry.proof:
            entry.proof = proof
        if remembered:
            self.counts.memo += 1
        else:
            self.counts.process += 1
            entry.hits += 1
            self.remember(key_id, entry)
        return entry

    def holds(self, entry: Entry) -> bool:
        """Whether no invalidation that this process has heard of touches the entry."""
        tick = self.invalidations.tick
        if not self.invalidations.spared(entry.names, entry.tick):
            return False
        entry.tick = tick
        return True

    def remember(self, key_id: Hashable, entry: Entry) -> None:
        scope = current_scope.get()
        if scope and scope.memo_room > entry.size:
            scope.memo_room -= entry.size
            self.memo[key_id] = entry
        else:
            self.memo.pop(key_id, None)
            self.memo_is_whole = False

    def shelved(self, key_id: Hashable) -> Entry | None:
        self.shelf = memory().shelves.get(self.shelf_name, NO_SHELF)
        return self.shelf.entries.get((self.prefix, key_id))

    def shelve(self, key_id: Hashable, entry: Entry) -> None:
        self.shelf = memory().put(self.shelf_name, (self.prefix, key_id), entry)

    def names_for(self, connection: Connection, key: Key, key_id: Key) -> list[bytes]:
        """What an entry depends on that its key alone shows."""
        binding = self.binding
        parameters = binding.plan.parameters(connection, self.tenant, key)
        purges, watched = binding.tenant_names(self.tenant, parameters[0])
        names = [*purges, purge_name(binding.contract.label, self.tenant, key_id), *watched]
        for pinned in binding.plan.dependencies.pinned:
            if len(pinned.parameters) > 1 and pinned.parameters[0] != 0:
                names += pinned.names(parameters)[1:]
            elif any(pinned.parameters):
                names.append(pinned.exact_name(parameters))
        return names

    def origin(self, key: Key) -> tuple[object, Key] | None:
        return (self.tenant, key) if self.binding.contract.may_store_keys else None

    def redis_key(self, key_id: Key) -> bytes:
        binding = self.binding
        assert binding.follower.ledger
        digest = codec.digest(binding.prefix + ascii((self.shelf_name, self.vary, key_id)).encode())
        return b"%s%s:%s" % (
            binding.follower.ledger.entry_prefix,
            binding.contract.label.encode(),
            digest.hex().encode(),
        )
