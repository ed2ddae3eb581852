"""Decides who loads a missing key, so that it is loaded once however many readers want it.

A reader needs three things in turn before it loads:

1. The key's *claim*, which one thread in a process holds. The others wait for its result.
2. The key's *lease* in Redis, which one process holds. The others poll Redis for its entry.
3. A *permit*, of which each contract has a few in each process.

A reader deals with every key that it has claimed before it waits for another's claim, so batches
can't deadlock. Every wait ends at a deadline, after which the reader loads for itself.

A signal handler may raise at any line. So a ``Turn`` notes each thing before taking it, and
``release()`` can safely be called again.
"""

from __future__ import annotations

import threading
from collections.abc import Hashable, Sequence
from contextlib import suppress
from queue import Empty

from .. import clock
from ..backends.memory import Entry
from ..conf import config, on_reset
from ..planning.plans import Key
from .batch import Answer, BatchRead, Miss
from .outcomes import Outcome, Reason
from .redis_tier import RedisTier
from .scoped_cache import KeyAndId, ScopedCache

SHORTEST_POLL, LONGEST_POLL = 0.002, 0.05
# Multiples of a lease's length. Each wait outlasts the one before, so when a loader dies, one
# reader takes over while the others are still waiting for its result.
LEASE_WAIT, CLAIM_WAIT, TOTAL_WAIT = 1.25, 1.5, 2
#: When this many other processes have held a lease and left nothing usable, the value is too large
#: to store, changes faster than it loads, or fails. Queueing for the lease would only add delay.
MAX_HOLDERS = 2

claims: dict[Hashable, Claim] = {}
on_reset(claims.clear)


class Claim:
    """One thread's undertaking to find a key's value for the whole process."""

    __slots__ = ("_waiters", "entry", "is_done", "load", "slot", "started", "thread")

    def __init__(self, slot: Hashable, thread: int, started: float) -> None:
        self.slot, self.thread, self.started = slot, thread, started
        self._waiters: list[threading.Lock] = []
        self.is_done = False
        #: The result, if it may be shared. Whoever waited must still check that it is valid.
        self.entry: Entry | None = None
        #: As ``BatchRead.last_load``, if the result came from the database.
        self.load = (clock.NEVER, 0)

    def finish(self) -> None:
        self.is_done = True
        self.withdraw()
        for waiter in self._waiters:
            if waiter.locked():
                waiter.release()

    def wait(self, seconds: float) -> bool:
        """Returns whether it finished in time."""
        waiter = threading.Lock()
        waiter.acquire()
        self._waiters.append(waiter)
        return self.is_done or waiter.acquire(timeout=max(seconds, 0))

    def withdraw(self) -> None:
        """Let the next reader start afresh, rather than wait for this claim."""
        if claims.get(self.slot) is self:
            claims.pop(self.slot, None)


class Turn:
    """The claims, leases and permit that one read holds. Whoever makes it must release it."""

    _batch: BatchRead
    _is_loading = False

    def __init__(self) -> None:
        self.redis, self._thread = RedisTier(), threading.get_ident()
        self._claims: dict[Key, Claim] = {}
        self._permits: list[None] = []

    def fetch_one(self, cache: ScopedCache, key: KeyAndId) -> Entry | None:
        """The entry, if Redis alone can answer. If not, ``fill()`` goes on from where this got."""
        if not cache.may_fetch(key[1]):
            return None
        claim = self._claim(cache, key[1])
        if claim is not self._claims[key[1]]:
            return None
        claim.entry = self.redis.fetch_one(cache, key)
        return claim.entry

    def load_alone(self, batch: BatchRead, misses: Sequence[Miss], refusal: Reason) -> None:
        """Answer from the database, for this reader alone."""
        self.release()
        self._batch = batch
        self._load(misses, refusal)

    def release(self) -> None:
        self._release_permit()
        for claim in self._claims.values():
            claim.finish()
        self._claims.clear()
        self.redis.release()

    # Within the process

    def fill(self, batch: BatchRead, misses: Sequence[Miss]) -> None:
        """Answer from Redis, from another reader's load or from the database."""
        self._batch, began = batch, clock.now()
        lease = batch.bound.workload.lease
        deadline = began + TOTAL_WAIT * lease
        while True:
            mine, theirs = self._claim_all(misses)
            self._fetch_or_load(mine, min(clock.now() + LEASE_WAIT * lease, deadline))
            if not theirs:
                return
            self.release()
            for miss, claim in theirs:
                overdue = claim.started + CLAIM_WAIT * lease
                if claim.wait(min(overdue, deadline) - clock.now()):
                    self._take_result(miss, claim, began)
                elif overdue <= deadline:
                    claim.withdraw()
            if not (misses := [miss for miss, _ in theirs if miss.id not in batch.answers]):
                return
            if clock.now() >= deadline:
                batch.events["wait_timeouts"] += len(misses)
                return self._load(misses)

    def _claim(self, cache: ScopedCache, key_id: Key) -> Claim:
        """Try to claim the key. Returns our own claim, or that of whoever came first."""
        slot, own = (cache.prefix, cache.partition_name, key_id), self._claims.get(key_id)
        if own is None or own.slot != slot:
            if own:
                own.finish()
            own = self._claims[key_id] = Claim(slot, self._thread, clock.now())
        return claims.setdefault(slot, own)

    def _claim_all(self, misses: Sequence[Miss]) -> tuple[list[Miss], list[tuple[Miss, Claim]]]:
        """The keys that this thread has claimed, and those that it must wait for."""
        batch = self._batch
        mine, nested, theirs = [], [], []
        for miss in misses:
            if (claim := self._claim(batch.cache, miss.id)) is self._claims[miss.id]:
                if not self._was_just_filled(miss):
                    mine.append(miss)
            elif claim.thread == self._thread:
                nested.append(miss)  # A loader wants a key of its own batch, which it has leased.
            elif batch.fall_back(
                [miss], batch.bound.terms.stale_while_revalidate, Reason.REVALIDATING
            ):
                theirs.append((miss, claim))
        if nested:
            self._load(nested)
        return mine, theirs

    def _was_just_filled(self, miss: Miss) -> bool:
        """Another thread may have finished between our look at memory and our claim."""
        batch = self._batch
        entry = batch.cache.in_memory(miss.id)
        if entry is None or entry is miss.previous:
            return False
        return batch.prove() and batch.serve(miss.id, entry, Outcome.PROCESS)

    def _share_answers(self) -> None:
        """Finish the claims whose keys have been answered."""
        answers, claimed = self._batch.answers, self._claims
        for key_id in [key_id for key_id in claimed if key_id in answers]:
            claim, (entry, outcome, reason, _) = claimed[key_id], answers[key_id]
            if outcome is Outcome.MISS:
                claim.load = self._batch.last_load
            if reason is None or outcome is Outcome.MISS:
                claim.entry = entry
            claim.finish()
            del claimed[key_id]

    def _take_result(self, miss: Miss, claim: Claim, asked: float) -> None:
        batch, entry = self._batch, claim.entry
        if entry is None or not batch.state.dependency_keys.isdisjoint(entry.dependency_keys):
            return
        # A load that began after this read did is as good as its own, even if a write has overtaken
        # it. The cached values that its loader read must be fresh enough for this scope too.
        started, synced = claim.load
        if started > asked and synced > batch.cache.check_after:
            batch.answers[miss.id] = Answer(entry, Outcome.PROCESS, None)
        elif not (batch.prove() and batch.serve(miss.id, entry, Outcome.PROCESS)):
            return
        batch.events["coalesced"] += 1

    # Between processes

    def _fetch_or_load(self, misses: Sequence[Miss], deadline: float) -> None:
        batch, pause = self._batch, SHORTEST_POLL
        holders: dict[Key, set[int]] = {}
        while misses:
            unanswered = batch.from_redis(misses)
            mine, misses = [], []
            for miss, holder in unanswered:
                if holder is not None:
                    holders.setdefault(miss.id, set()).add(holder)
                    if len(holders[miss.id]) <= MAX_HOLDERS:
                        misses.append(miss)
                        continue
                mine.append(miss)
            if mine:
                if batch.answers:
                    self._share_answers()
                self._load(mine)
            if misses:
                may_be_stale = batch.bound.terms.stale_while_revalidate
                misses = batch.fall_back(misses, may_be_stale, Reason.REVALIDATING)
            if misses and clock.now() >= deadline:
                batch.events["wait_timeouts"] += len(misses)
                return self._load(misses)
            if misses:
                self._share_answers()
                batch.events["lease_waits"] += pause == SHORTEST_POLL
                clock.sleep(pause)
                pause = min(pause * 1.5, LONGEST_POLL)
        self._share_answers()

    # At the database

    def _load(self, misses: Sequence[Miss], refusal: Reason | None = None) -> None:
        # A loader that reads its own contract must not wait for the permit that it holds.
        if self._thread not in self._batch.bound.workload.loading_threads:
            misses = self._wait_for_permit(misses)
        if misses:
            self._batch.from_database(misses, refusal)
        self._release_permit()
        self._share_answers()
        self.redis.release()

    def _wait_for_permit(self, misses: Sequence[Miss]) -> Sequence[Miss]:
        """Returns the keys that still need loading. No read fails for want of a permit."""
        batch, workload = self._batch, self._batch.bound.workload
        self._is_loading = True
        workload.loading_threads.add(self._thread)
        with suppress(Empty):
            self._permits.append(workload.permits.get_nowait())
            return misses
        batch.events["throttled"] += 1
        if misses := batch.fall_back(misses, batch.bound.terms.stale_while_revalidate, Reason.BUSY):
            try:
                self._permits.append(workload.permits.get(timeout=config().LOAD_WAIT))
            except Empty:
                batch.events["wait_timeouts"] += len(misses)
        return misses

    def _release_permit(self) -> None:
        if self._is_loading:
            workload = self._batch.bound.workload
            if self._permits:
                workload.permits.put(self._permits.pop())
            workload.loading_threads.discard(self._thread)
            self._is_loading = False
