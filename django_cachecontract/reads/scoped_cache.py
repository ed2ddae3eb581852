"""One scope's view of one contract for one tenant, and the rule for what it may be served.

An entry is served when two things hold. The scope is *fresh*: the process has checked for changes
since the scope began, and has heard of all that are older than ``max_stale``. And the entry is
*valid*: see ``is_valid()``. The memo, process memory, Redis, the existence filter and another
thread's load are all judged by that one method, in sync and async code alike.
"""

from __future__ import annotations

from binascii import hexlify
from collections.abc import Hashable, Sequence, Set
from math import inf
from typing import Any

from .. import clock
from ..backends.connection_state import uncommitted
from ..backends.memory import NO_PARTITION, Entry, memory
from ..context import Scope, bypassing, current_scope
from ..planning.dependency_keys import canonical, is_purge
from ..planning.plans import Key
from . import codec
from .bound_contract import BoundContract
from .events import Witness
from .outcomes import IN_MEMORY, Outcome, Reason
from .switches import SWITCHED_OFF

#: Keys per look at the clock, per Redis round trip and per query.
CHUNK = 500
#: A key as a source takes it, and its id: the same in plain values, which entries are found by.
KeyAndId = tuple[Key, Key]
#: Earlier than every check, and later than a follower's "none yet".
_ANY_CHECK = 1


class ScopedCache:
    """Everything that a hit needs, gathered once per scope, contract and tenant."""

    __slots__ = (
        "bound",
        "bypass",
        "check_after",
        "counts",
        "follower",
        "fresh_as_of",
        "invalidations",
        "max_stale",
        "memo",
        "memo_is_whole",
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
        #: How reads ended, other than in a hit in memory.
        self.outcomes: set[tuple[Outcome, Reason | None]] | None = None
        #: Time spent in reads that needed more than memory.
        self.seconds = 0.0
        self.bind(bound)

    def bind(self, bound: BoundContract) -> None:
        self.follower = follower = bound.follower
        self.invalidations = follower.invalidations
        self.now = self.fresh_as_of = clock.NEVER
        self.counts, terms = bound.counts, bound.terms
        self.max_stale = terms.max_stale
        #: The scope needs a freshness check with a later sequence than this.
        self.check_after = self.sequence
        if terms.check_every and clock.now() - follower.synced_at < terms.check_every:
            self.check_after = _ANY_CHECK
        #: Why reads are answered from the database, if they are.
        self.bypass = bound.refusal
        if bound.catalog.switches:
            self.bypass = bound.reason_to_bypass(self.tenant)
        self.prefix = (bound.local_prefix, self.vary) if self.vary else bound.local_prefix
        self.partition_name = (bound.schema if bound.per_schema else None, canonical(self.tenant))
        self.partition = memory().partitions.get(self.partition_name, NO_PARTITION)
        self.partition.used = self.sequence
        self.bound = bound  # Last, so that an interrupted call is made again.

    @property
    def fills(self) -> bool:
        """Whether loads are stored. In shadow mode they are, though nobody is served them."""
        return self.bypass is None or self.bypass is Reason.SHADOW

    @property
    def is_switched_off(self) -> bool:
        return self.bypass in SWITCHED_OFF

    def is_valid(self, entry: Entry, now: float, own_writes: Set[bytes] | None = None) -> bool:
        """Whether an entry is unexpired, and untouched by any change that the reader must see.

        Those are the commits that this process has heard of, and the reader's uncommitted
        ``own_writes``. Async code can't reach its connection without a thread, so a caller may
        leave those out. Every connection's uncommitted writes then count.
        """
        if now >= entry.expires:
            return False
        if entry.sequence != (sequence := self.invalidations.sequence):
            if not self.invalidations.spared(entry.dependency_keys, entry.sequence):
                return False
            entry.sequence = sequence
        if own_writes is not None:
            return not own_writes or own_writes.isdisjoint(entry.dependency_keys)
        if uncommitted:
            for written in list(uncommitted.values()):
                if not written.isdisjoint(entry.dependency_keys):
                    return False
        return True

    def may_serve_stale(self, entry: Entry, now: float, own_writes: Set[bytes]) -> bool:
        """The one exception, for a contract that allows it. It never hides a purge or own write."""
        grace = 0 if self.bound.contract.changes_with_time else self.max_stale
        depends_on, scope = entry.dependency_keys, current_scope.get()
        return (
            now - entry.fresh_as_of < self.max_stale
            and now < entry.expires + grace
            and self.invalidations.spared(filter(is_purge, depends_on), entry.sequence)
            and not (scope and scope.wrote_any(depends_on))
            and own_writes.isdisjoint(depends_on)
        )

    def get_ready(self, first: Hashable, may_block: bool, is_alone: bool = False) -> bool:
        """Do the freshness check if Redis alone can. Returns whether ``hit()`` may be tried."""
        if self.bypass or bypassing.get():
            return False
        follower, bound = self.follower, self.bound
        if follower.synced < self.check_after:
            if may_block and self.lacks_only_a_check(first, is_alone):
                follower.catch_up_with_ledger()
            if follower.synced < self.check_after:
                return False
        fresh_as_of = follower.fresh_as_of
        self.now = now = clock.now()
        if now - fresh_as_of >= self.max_stale:
            return False
        if fresh_as_of != self.fresh_as_of:
            # An ageing watermark is renewed at a first read, before anyone has to wait for it.
            if self.oldest == inf and now - fresh_as_of >= self.max_stale / 2:
                return False
            if bound.catalog.lacks_announced_change:
                return False
            self.fresh_as_of, self.oldest = fresh_as_of, min(fresh_as_of, self.oldest)
        return bound.revision == bound.catalog.revision

    def lacks_only_a_check(self, first: Hashable, is_alone: bool) -> bool:
        """With nothing to serve in memory, a fetch from Redis does the check on its way."""
        if self.follower.synced >= self.check_after or self.bypass or bypassing.get():
            return False
        entry = self.partition.entries.get((self.prefix, first))
        return entry is not None and (not is_alone or self.is_valid(entry, clock.now()))

    def hit(self, key_id: Hashable, witness: Witness | None) -> Entry | None:
        """The entry, if it can be served as it is. For use straight after ``get_ready()``."""
        fresh_as_of, now, remembered = self.fresh_as_of, self.now, self.memo.get(key_id)
        entry = remembered or self.partition.entries.get((self.prefix, key_id))
        if entry is None or now >= entry.refresh_at or not self.is_valid(entry, now):
            return None
        if fresh_as_of > entry.fresh_as_of:
            entry.fresh_as_of = fresh_as_of
        if remembered:
            self.counts.memo += 1
        else:
            self.counts.process += 1
            entry.hits += 1
            # As remember(), whose call would add a twentieth to each hit.
            if (scope := current_scope.get()) and scope.memo_room > entry.size:
                scope.memo_room -= entry.size
                self.memo[key_id] = entry
            else:
                self.memo_is_whole = False
        if witness:
            witness.saw(entry, Outcome.MEMO if remembered else Outcome.PROCESS, None)
        return entry

    def hits(
        self, keys: Sequence[KeyAndId], may_block: bool, witness: Witness | None
    ) -> tuple[dict[Any, Any], list[KeyAndId]]:
        """Copies of the values that can be served as they are, and the other keys."""
        found: dict[Any, Any] = {}
        missing: list[KeyAndId] = []
        hit = self.hit
        for start in range(0, len(keys), CHUNK):
            if not self.get_ready(keys[start][1], may_block, len(keys) == 1):
                return found, [*missing, *keys[start:]]
            for key, key_id in keys[start : start + CHUNK]:
                entry = hit(key_id, witness)
                if entry is None:
                    missing.append((key, key_id))
                elif not entry.absent:
                    found[key[0] if len(key) == 1 else key] = entry.copy()
        return found, missing

    def remember(self, key_id: Hashable, entry: Entry) -> None:
        scope = current_scope.get()
        if scope and scope.memo_room > entry.size:
            scope.memo_room -= entry.size
            self.memo[key_id] = entry
        else:
            self.memo_is_whole = False
            self.memo.pop(key_id, None)

    def count(self, outcome: Outcome, reason: Reason | None, keys: int = 1) -> None:
        """Tally reads that ``hit()`` didn't answer."""
        counts = self.counts
        setattr(counts, outcome, getattr(counts, outcome) + keys)
        if outcome in IN_MEMORY:
            return
        if reason:
            counts.events[f"{outcome}:{reason}"] += keys
        if self.outcomes is None:
            self.outcomes = set()
        self.outcomes.add((outcome, reason))

    def holds(self, key_id: Hashable) -> bool:
        """Whether the memo or process memory has an entry, valid or not."""
        return key_id in self.memo or self.in_memory(key_id) is not None

    def may_fetch(self, key_id: Hashable) -> bool:
        """Whether asking Redis is surely the next step, whatever the connection's state."""
        bound = self.bound
        if self.bypass or bound.is_outdated or not self.follower.stamp.position:
            return False
        if uncommitted or bound.has_filter:  # Either may keep the key away from Redis.
            return False
        entry = self.in_memory(key_id) or self.memo.get(key_id)
        return entry is None or not self.is_valid(entry, clock.now())

    def in_memory(self, key_id: Hashable) -> Entry | None:
        self.partition = memory().partitions.get(self.partition_name, NO_PARTITION)
        return self.partition.entries.get((self.prefix, key_id))

    def keep_in_memory(self, key_id: Hashable, entry: Entry) -> None:
        self.partition = memory().put(self.partition_name, (self.prefix, key_id), entry)

    def redis_key(self, key_id: Key) -> bytes:
        bound, name = self.bound, ascii((self.partition_name, self.vary, key_id)).encode()
        return bound.redis_prefix + hexlify(codec.digest(bound.prefix + name))
