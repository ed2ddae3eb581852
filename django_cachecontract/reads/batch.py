"""Each tier's part in a read that memory couldn't answer at once.

A tier is given ``Miss``es, which never change. It records an ``Answer`` for each that it can, and
returns the rest.
"""

from __future__ import annotations

from collections.abc import Sequence
from time import perf_counter
from typing import Any, NamedTuple

from django.core.exceptions import MultipleObjectsReturned, ObjectDoesNotExist

from .. import clock
from ..backends.connection_state import ConnectionState
from ..backends.memory import Entry, memory
from ..backends.transaction import Stamp
from ..compat.interrupts import is_interruption
from ..exceptions import InvalidKey, ListTooLong, TenantRequired
from ..planning.dependency_keys import EVERYTHING, purge_key
from ..planning.plans import Key
from . import codec, entries
from .outcomes import Outcome, Reason
from .redis_tier import RedisTier
from .scoped_cache import KeyAndId, ScopedCache
from .source import LoadContext, Loaded
from .switches import SWITCHED_OFF

#: These are answers or mistakes, not failures that a stale value should hide.
_NOT_FAILURES = InvalidKey, ListTooLong, MultipleObjectsReturned, ObjectDoesNotExist, TenantRequired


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

    def __init__(
        self,
        cache: ScopedCache,
        state: ConnectionState,
        redis: RedisTier,
        given: Any,
        refresh_within: float | None,
    ) -> None:
        self.cache, self.state, self.redis = cache, state, redis
        self.bound = bound = cache.bound
        self.follower, self.events = bound.follower, bound.counts.events
        self.context = LoadContext(state.connection, cache.tenant, cache.vary, given)
        #: For a reload that nobody waits for: an entry must have this many seconds left.
        self.refresh_within = refresh_within
        #: By the key's id.
        self.answers: dict[Key, Answer] = {}
        #: Whether the freshness check that comes just before a load has failed.
        self.is_unproven = False
        #: When the latest load began, and the sequence of the latest freshness check by then.
        self.last_load = (clock.NEVER, 0)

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

    def from_redis(self, misses: Sequence[Miss]) -> list[tuple[Miss, int | None]]:
        """Answer from Redis, and ask for a lease on each key that it lacks.

        Returns the rest, each with the lease's holder if that is another reader.
        """
        cache, redis, min_ttl = self.cache, self.redis, self.refresh_within or 0.0
        for _, _, reason, previous in misses:
            if previous and reason is Reason.REFRESHED_EARLY:
                # Accept Redis's entry only if it expires later than the one being refreshed.
                left = previous.expires - clock.now()
                min_ttl = max(min_ttl, left + entries.ttl_of(cache, previous) / 100)
        replies = redis.fetch(cache, [miss.id for miss in misses], min_ttl)
        is_proven = self.prove()
        self.is_unproven |= not is_proven
        if not (replies and redis.sequence and is_proven):
            return [(miss, None) for miss in misses]
        rest: list[tuple[Miss, int | None]] = []
        for miss, found in zip(misses, replies, strict=True):
            if found.blob is None:
                if found.was_invalidated and miss.reason is Reason.COLD:
                    miss = miss._replace(reason=Reason.INVALIDATED)
                rest.append((miss, None if found.holder == redis.holder else found.holder))
                continue
            entry = redis.entry_in(cache, (miss.key, miss.id), found)
            if entry and self.serve(miss.id, entry, Outcome.REDIS):
                cache.keep_in_memory(miss.id, entry)
            else:
                self.events["undecodable"] += entry is None
                rest.append((miss, None))
        return rest

    # The database

    def from_database(self, misses: Sequence[Miss], refusal: Reason | None) -> None:
        """Load the keys, and keep the entries unless there is a ``refusal`` or one turns up."""
        bound, cache, state = self.bound, self.cache, self.state
        try:
            bound.database.refresh_for_load(state)
            if bound.is_outdated and bound.reason_to_bypass(cache.tenant) in SWITCHED_OFF:
                return  # The reader leaves unanswered keys to the ORM.
            stamp, started = bound.database.moment_of_load(state)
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
        seconds = perf_counter() - began
        bound.workload.note_load(seconds)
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
            origin = (cache.tenant, miss.key) if bound.contract.may_store_keys else None
            body = b"" if reason else codec.serialise(loaded.raw, seconds, origin)
            key = miss.key, miss.id
            entry = entries.new_entry(cache, key, loaded.raw, depends_on, sequence, started)
            lifetime = entries.jittered(entries.ttl_of(cache, entry))
            entries.set_expiry(entry, min(started + lifetime, loaded.expires), seconds)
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
                cache.keep_in_memory(miss.id, entry)
                self.events["stored"] += 1
                self.events["stored_bytes"] += len(body)
                if position:
                    self.redis.store(bound, entry, body, position)
            self.answers[miss.id] = Answer(entry, Outcome.MISS, reason, miss.previous)

    def ask_source(self, keys: Sequence[Key]) -> list[Loaded]:
        return self.bound.source.load(self.context, keys)

    def may_hold_unseen_writes(self) -> bool:
        """Whether a trigger or a procedure may have changed the rows, in this very transaction."""
        bound = self.bound
        return bound.terms.outside_writers and bound.database.may_have_written(self.state)

    def _refusal_of_load(self, stamp: Stamp | None, started: float) -> Reason | None:
        if self.is_unproven:
            return Reason.UNPROVEN
        if stamp is None or self.bound.database.follower is not self.follower:
            return Reason.OLD_SNAPSHOT
        if self.state.began and not self.bound.database.is_watching(self.bound.watches, started):
            return Reason.OLD_SNAPSHOT  # It is from before writers reported on these tables.
        return Reason.OWN_WRITE if self.may_hold_unseen_writes() else None
