"""Each tier's part in a read that memory couldn't answer at once.

A tier is given ``Miss``es, which never change. It records an ``Answer`` for each that it can, and
returns the rest.
"""

from __future__ import annotations

import random
from collections.abc import Sequence
from math import log
from time import perf_counter
from typing import Any, NamedTuple

from django.core.exceptions import MultipleObjectsReturned, ObjectDoesNotExist

from .. import clock
from ..backends.connection_state import ConnectionState
from ..backends.memory import Entry, memory, size_of
from ..backends.transaction import Sight, Stamp
from ..compat.interrupts import is_interruption
from ..conf import on_reset
from ..exceptions import InvalidKey, ListTooLong, TenantRequired
from ..planning.dependency_keys import EVERYTHING, purge_key
from ..planning.plans import Key
from . import codec
from .outcomes import Outcome, Reason
from .scoped_cache import KeyAndId, ScopedCache
from .source import LoadContext, Loaded
from .switches import SWITCHED_OFF

#: Each process adds at most this many empty results to Redis, per contract and ``negative_ttl``.
MAX_SHARED_NEGATIVES = 10_000
#: In bytes: an entry with its place in a partition, and one dependency key.
_ENTRY_SIZE, _DEPENDENCY_KEY_SIZE = 900, 56
#: These are answers or mistakes, not failures that a stale value should hide.
_NOT_FAILURES = InvalidKey, ListTooLong, MultipleObjectsReturned, ObjectDoesNotExist, TenantRequired
#: Of its own, so that a program's seeded sequence isn't disturbed.
_random = random.Random()
on_reset(_random.seed)  # Or forked workers would all refresh an entry at the same moment.


class Miss(NamedTuple):
    """A key that memory didn't answer."""

    key: Key
    id: Key
    reason: Reason
    #: What memory held. It is still valid if the reason is REFRESHED_EARLY.
    previous: Entry | None


class Answer(NamedTuple):
    entry: Entry
    outcome: Outcome
    reason: Reason | None
    #: For a miss: the entry that memory held before.
    previous: Entry | None = None


class BatchRead:
    """A read of up to a few hundred keys, on one connection."""

    __slots__ = (
        "answers",
        "bound",
        "cache",
        "context",
        "events",
        "follower",
        "is_unproven",
        "last_load",
        "redis_keys",
        "refresh_within",
        "state",
        "unsent",
    )  # fmt: skip

    def __init__(
        self,
        cache: ScopedCache,
        state: ConnectionState,
        given: Any = None,
        refresh_within: float | None = None,
    ) -> None:
        self.cache, self.state = cache, state
        self.bound = bound = cache.bound
        self.follower, self.events = bound.follower, bound.counts.events
        self.context = LoadContext(state.connection, cache.tenant, cache.vary, given)
        #: For a reload that nobody waits for: an entry must have this many seconds left.
        self.refresh_within = refresh_within
        #: These two are by the key's id.
        self.answers: dict[Key, Answer] = {}
        self.redis_keys: dict[Key, bytes] = {}
        #: Whether the freshness check failed after the keys were asked of Redis.
        self.is_unproven = False
        #: When the latest load began, and the sequence of the latest freshness check by then.
        self.last_load = (clock.NEVER, 0)
        #: Loaded entries that are yet to go to Redis: key, bytes and milliseconds to live.
        self.unsent: list[tuple[bytes, bytes, int]] = []

    def prove(self) -> bool:
        """Whether the scope is fresh. Does its freshness check if that is due."""
        cache, database = self.cache, self.bound.database
        return (
            database.prove(self.state, cache.check_after, cache.max_stale)
            and database.follower is self.follower
        )

    def is_valid(self, entry: Entry) -> bool:
        return self.cache.is_valid(entry, clock.now(), self.state.dependency_keys)

    def serve(self, key_id: Key, entry: Entry, outcome: Outcome) -> bool:
        """Answer with a cached entry if it is valid. For a scope that is fresh."""
        # Read before validating. Otherwise another thread's check could invalidate the entry in
        # between, and we would credit the entry with that check's later time.
        fresh_as_of = self.follower.fresh_as_of
        if not self.is_valid(entry):
            return False
        if fresh_as_of > entry.fresh_as_of:
            entry.fresh_as_of = fresh_as_of
        self.answers[key_id] = Answer(entry, outcome, None)
        return True

    def dependency_keys_of(self, key: Key, key_id: Key) -> list[bytes]:
        """What an entry depends on that its key alone shows."""
        bound, tenant = self.bound, self.cache.tenant
        return [
            *bound.purge_keys(tenant),
            purge_key(bound.contract.label, tenant, key_id),
            *bound.source.dependency_keys(self.context, key),
        ]

    # Memory

    def from_memory(self, keys: Sequence[KeyAndId]) -> list[Miss]:
        """Answer from the memo or from process memory. For a scope that is fresh."""
        return [miss for key, key_id in keys if (miss := self._look_in_memory(key, key_id))]

    def _look_in_memory(self, key: Key, key_id: Key) -> Miss | None:
        cache, within = self.cache, self.refresh_within
        remembered, kept = cache.memo.get(key_id), cache.in_memory(key_id)
        if remembered is None and kept is None:
            was_evicted = hash((cache.prefix, key_id)) in memory().evicted
            return Miss(key, key_id, Reason.EVICTED if was_evicted else Reason.COLD, None)
        miss, now = None, clock.now()
        for entry, outcome in ((remembered, Outcome.MEMO), (kept, Outcome.PROCESS)):
            if entry is None:
                continue
            if not self.is_valid(entry):
                reason = Reason.EXPIRED if now >= entry.expires else Reason.INVALIDATED
            elif now + (within or 0) >= entry.refresh_at:
                reason = Reason.REFRESHED_EARLY
            elif within is not None and self.follower.stamp.position:
                # A refresh must make sure that Redis has the entry too, so treat it as missing.
                reason = Reason.COLD
            elif self.prove() and self.serve(key_id, entry, outcome):
                entry.hits += outcome is Outcome.PROCESS and within is None
                return None
            else:
                reason = Reason.INVALIDATED
            miss = Miss(key, key_id, reason, entry)
        return miss

    def fall_back(self, misses: Sequence[Miss], may_be_stale: bool, reason: Reason) -> list[Miss]:
        """Answer with what memory held, where it is still valid or may be served stale."""
        return [miss for miss in misses if not self._fall_back(miss, may_be_stale, reason)]

    def _fall_back(self, miss: Miss, may_be_stale: bool, reason: Reason) -> bool:
        entry, cache, now = miss.previous, self.cache, clock.now()
        if entry is None:
            return False
        if (
            miss.reason is Reason.REFRESHED_EARLY
            and self.follower.is_within(cache.max_stale)
            and self.serve(miss.id, entry, Outcome.PROCESS)
        ):
            entry.refresh_at = (now + entry.expires) / 2
            return True
        if not (may_be_stale and cache.may_serve_stale(entry, now, self.state.dependency_keys)):
            return False
        cache.counts.worst_stale = max(cache.counts.worst_stale, now - entry.fresh_as_of)
        self.answers[miss.id] = Answer(entry, Outcome.STALE, reason)
        return True

    # Redis

    def from_redis(
        self, misses: Sequence[Miss], owner: int, lease: float
    ) -> list[tuple[Miss, int | None]]:
        """Answer from Redis, and ask for a lease on each key that it lacks.

        Returns the rest, each with its lease's owner, or None where there is no lease to wait for.
        """
        started = clock.now()
        sequence, replies = self._fetch(misses, owner, lease, started)
        if not self.prove():
            self.is_unproven, sequence = True, 0
        if not replies:
            return [(miss, None) for miss in misses]
        rest: list[tuple[Miss, int | None]] = []
        for miss, (reply, number) in zip(misses, replies, strict=True):
            if not sequence:
                # Nothing in this reply can be trusted, but its leases must still be released.
                rest.append((miss, owner if reply == owner else None))
            elif isinstance(reply, bytes):
                if not self._adopt(miss, reply, sequence, started + number / 1000):
                    rest.append((miss, None))
            elif number and miss.reason is Reason.COLD:
                rest.append((miss._replace(reason=Reason.INVALIDATED), reply))
            else:
                rest.append((miss, reply))
        return rest

    def _fetch(
        self, misses: Sequence[Miss], owner: int, lease: float, now: float
    ) -> tuple[int, list[tuple[bytes | int, int]]]:
        if not self.follower.stamp.position:
            return 0, []
        keys, min_ttl = [], self.refresh_within or 0.0
        for _, key_id, reason, previous in misses:
            self.redis_keys[key_id] = key = self.cache.redis_key(key_id)
            keys.append(key)
            if previous and reason is Reason.REFRESHED_EARLY:
                # Accept Redis's entry only if it expires later than the one being refreshed.
                min_ttl = max(min_ttl, previous.expires - now + self._ttl_of(previous) / 100)
        return self.follower.fetch(keys, owner, lease, min_ttl) or (0, [])

    def _adopt(self, miss: Miss, blob: bytes, sequence: int, expires: float) -> bool:
        """Answer with an entry from Redis, if it can be read and is valid."""
        entry = None
        if unsealed := codec.unseal(self.redis_keys[miss.id], blob):
            dependency_keys, raw, load_seconds = unsealed
            try:
                entry = self.new_entry(miss, raw, dependency_keys, sequence, clock.NEVER)
            except Exception as error:  # A loader's result may need another release's classes.
                if is_interruption(error):
                    raise
        if entry is None:
            self.events["undecodable"] += 1
            return False
        _set_expiry(entry, min(expires, clock.now() + self._ttl_of(entry)), load_seconds)
        if not self.serve(miss.id, entry, Outcome.REDIS):
            return False
        self.cache.keep_in_memory(miss.id, entry)
        return True

    def send_to_redis(self, leased: Sequence[Key], owner: int) -> None:
        """Store what was loaded, and release the leases on these keys."""
        leases = [self.redis_keys[key_id] for key_id in leased if key_id in self.redis_keys]
        if (self.unsent or leases) and (ledger := self.follower.ledger):
            ledger.store(self.unsent, leases, owner, self.bound.counts.note_failed_stores)
            self.unsent = []

    # The database

    def from_database(self, misses: Sequence[Miss], refusal: Reason | None) -> None:
        """Load the keys, and keep the entries unless there is a ``refusal`` or one turns up."""
        bound, state = self.bound, self.state
        try:
            bound.database.refresh_for_load(state)
            if bound.is_outdated and bound.reason_to_bypass(self.cache.tenant) in SWITCHED_OFF:
                return  # The reader leaves unanswered keys to the ORM.
            stamp, started = self.moment_of_load()
            synced, fresh_as_of = self.follower.synced, self.follower.fresh_as_of
            began = perf_counter()
            results = self.ask_source([miss.key for miss in misses])
        except _NOT_FAILURES:
            raise
        except Exception as error:
            self.events["load_errors"] += 1
            # Hiding the error would let a transaction that it has aborted end without one.
            if (state.is_open and state.has_failed) or is_interruption(error):
                raise
            if self.fall_back(misses, bound.terms.stale_if_error, Reason.ERROR):
                raise
            return
        bound.workload.load_seconds = seconds = perf_counter() - began
        self.last_load = (started, synced)
        self.events["loads"] += 1
        self.events["loaded_keys"] += len(misses)
        self.events["load_micros"] += int(seconds * 1e6)

        refusal = refusal or self._refusal_of_load(stamp, started)
        sequence, position = stamp or (0, None)
        for miss, loaded in zip(misses, results, strict=True):
            depends_on = self.dependency_keys_of(miss.key, miss.id)
            if loaded.dependency_keys:
                depends_on = [*dict.fromkeys([*depends_on, *loaded.dependency_keys])]
            reason = refusal or loaded.refusal
            if state.dependency_keys and not state.dependency_keys.isdisjoint(depends_on):
                reason = Reason.OWN_WRITE
            elif not reason and loaded.watches:
                is_listed = bound.database.is_watching(loaded.watches, since=started)
                reason = None if is_listed else Reason.NOT_LISTED_YET
            # Before the entry is sized, since pickling makes non-ASCII text hold more memory.
            origin = (self.cache.tenant, miss.key) if bound.contract.may_store_keys else None
            body = b"" if reason else codec.serialise(loaded.raw, seconds, origin)
            entry = self.new_entry(miss, loaded.raw, depends_on, sequence, started)
            # Jittered downwards only, since ``ttl`` is a bound too.
            lifetime = self._ttl_of(entry) * (1 - 0.1 * _random.random())
            _set_expiry(entry, min(started + lifetime, loaded.expires), seconds)
            if reason:
                self.answers[miss.id] = Answer(entry, Outcome.BYPASS, reason)
                continue
            if EVERYTHING in loaded.dependency_keys:
                # It was computed from cached values, and is no younger than they are.
                entry.fresh_as_of = min(started, fresh_as_of)
            reason = miss.reason
            if len(body) > bound.terms.max_bytes or len(depends_on) > codec.MAX_DEPENDENCY_KEYS:
                reason = Reason.TOO_LARGE
            elif entry.expires > started:
                self._keep(miss.id, entry, body, position)
            self.answers[miss.id] = Answer(entry, Outcome.MISS, reason, miss.previous)

    def ask_source(self, keys: Sequence[Key]) -> list[Loaded]:
        return self.bound.source.load(self.context, keys)

    def moment_of_load(self) -> tuple[Stamp | None, float]:
        """A stamp and a time, such that the next statement sees every commit before them."""
        state = self.state
        stamp, now, began = self.follower.stamp, clock.now(), state.began
        if began is None or self.bound.database.is_private:  # Nobody else writes to it.
            return stamp, now
        if began.stamp != stamp and state.sight() is Sight.LATEST:
            return stamp, now
        return began.stamp, began.time

    def may_hold_unseen_writes(self) -> bool:
        """Whether a trigger or a procedure may have changed the rows, in this very transaction."""
        state, bound = self.state, self.bound
        if not (bound.terms.outside_writers and state.is_open) or bound.database.is_private:
            return False
        written = state.dialect.has_written(state.query)
        return bool(state.pending) if written is None else written

    def _refusal_of_load(self, stamp: Stamp | None, started: float) -> Reason | None:
        if self.is_unproven:
            return Reason.UNPROVEN
        if stamp is None or self.bound.database.follower is not self.follower:
            return Reason.OLD_SNAPSHOT
        if self.state.began and not self.bound.database.is_watching(self.bound.watches, started):
            return Reason.OLD_SNAPSHOT  # It is from before writers reported on these tables.
        return Reason.OWN_WRITE if self.may_hold_unseen_writes() else None

    def _keep(self, key_id: Key, entry: Entry, body: bytes, position: bytes | None) -> None:
        """Put a loaded entry in memory, and queue it for Redis."""
        self.cache.keep_in_memory(key_id, entry)
        self.events["stored"] += 1
        self.events["stored_bytes"] += len(body)
        key, left = self.redis_keys.get(key_id), int((entry.expires - clock.now()) * 1000)
        if position and key and left > 0 and self._redis_has_room(entry):
            self.unsent.append((key, codec.seal(key, position, entry.dependency_keys, body), left))

    def _redis_has_room(self, entry: Entry) -> bool:
        """Caps what made-up keys can add. An empty list is as easily made up as a missing row."""
        if entry.raw != ():
            return True
        workload, now = self.bound.workload, clock.now()
        since, count = workload.negatives
        if now - since > self.bound.terms.negative_ttl:
            since, count = now, 0
        workload.negatives = (since, count + 1)
        if count >= MAX_SHARED_NEGATIVES:
            self.events["negatives_capped"] += 1
        return count < MAX_SHARED_NEGATIVES

    # Entries

    def new_entry(
        self, miss: Miss, raw: Any, depends_on: Sequence[bytes], sequence: int, fresh_as_of: float
    ) -> Entry:
        """An entry that lacks only its lifetime."""
        entry, source = Entry(), self.bound.source
        copy = source.prepare(raw)
        entry.label, entry.key, entry.id = self.bound.contract.label, miss.key, miss.id
        entry.raw, entry.hits = raw, 0
        entry.copy, entry.absent = copy or _nothing, copy is None
        entry.dependency_keys = tuple(depends_on)
        entry.sequence, entry.fresh_as_of = sequence, fresh_as_of
        entry.size = (
            _ENTRY_SIZE
            + len(depends_on) * _DEPENDENCY_KEY_SIZE
            + size_of(miss.key + self.cache.vary)
            + size_of(raw)
            + source.prepared_bytes(raw, entry.copy)
        )
        return entry

    def _ttl_of(self, entry: Entry) -> float:
        terms = self.bound.terms
        return terms.negative_ttl if entry.absent else terms.ttl


def _set_expiry(entry: Entry, expires: float, load_seconds: float) -> None:
    """Also draws when this process refreshes it: the slower the load, the earlier (XFetch)."""
    left = expires - clock.now()
    lead = (load_seconds + 0.01 * left) * (1 - log(1 - _random.random()))
    entry.expires, entry.refresh_at = expires, expires - min(lead, left / 2)


def _nothing() -> None:
    return None
