"""A read that needs more than a hit: the freshness check, the switches, and each tier in turn."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..backends.connection_state import ConnectionState
from ..planning.plans import Key
from . import existence
from .batch import Answer, BatchRead, Miss
from .outcomes import Outcome, Reason
from .scoped_cache import CHUNK, KeyAndId, ScopedCache
from .single_flight import Turn


def read(
    cache: ScopedCache,
    state: ConnectionState,
    turn: Turn,
    keys: Sequence[KeyAndId],
    given: Any = None,
    refresh_within: float | None = None,
) -> dict[Key, Answer]:
    """Answers by the key's id. A key has none if the contract is switched off for it."""
    size = max(1, CHUNK // max(1, len(keys[0][0])))
    if len(keys) > size:
        answers: dict[Key, Answer] = {}
        for start in range(0, len(keys), size):
            chunk = keys[start : start + size]
            answers |= read(cache, state, turn, chunk, given, refresh_within)
        return answers

    batch, is_fresh = BatchRead(cache, state, turn.redis, given, refresh_within), True
    fills = cache.fills
    # With nothing in memory to judge, the fetch from Redis does the freshness check on its way.
    if fills and (not batch.follower.stamp.position or any(cache.holds(i) for _, i in keys)):
        is_fresh = batch.prove()
    if cache.bound.is_outdated or not fills:
        checked_with = batch.follower if fills else None
        _rebind(cache, state)
        if cache.is_switched_off or (refresh_within is not None and not cache.fills):
            return {}
        batch = BatchRead(cache, state, turn.redis, given, refresh_within)
        if (fills := cache.fills) and batch.follower is not checked_with:
            is_fresh = batch.prove()
    catalog = cache.bound.catalog
    state.use_watches(catalog.watches)

    if not fills and cache.bypass:
        misses = [Miss(key, key_id, cache.bypass, None) for key, key_id in keys]
        turn.load_alone(batch, misses, cache.bypass)
        return batch.answers
    if is_fresh and catalog.checked >= catalog.changed:
        _read_tiers(turn, batch, keys)
    else:
        misses = [
            Miss(key, key_id, Reason.UNPROVEN, cache.in_memory(key_id) or cache.memo.get(key_id))
            for key, key_id in keys
        ]
        turn.load_alone(batch, misses, Reason.UNPROVEN)
    if cache.bound.is_outdated:
        _rebind(cache, state)  # The round trip that fetched them may have brought news of a switch.
    if cache.is_switched_off:
        return {}
    if cache.bypass and refresh_within is None:
        _overrule_hits(turn, batch, keys, cache.bypass)
    return batch.answers


def _rebind(cache: ScopedCache, state: ConnectionState) -> None:
    cache.bind(cache.bound.binder.bind(state, recheck=True))


def _read_tiers(turn: Turn, batch: BatchRead, keys: Sequence[KeyAndId]) -> None:
    misses, written = batch.from_memory(keys), []
    if own_writes := batch.state.dependency_keys:
        written = [
            miss
            for miss in misses
            if not own_writes.isdisjoint(batch.dependency_keys_of(miss.key, miss.id))
        ]
        written_ids = {miss.id for miss in written}
        misses = [miss for miss in misses if miss.id not in written_ids]
    if batch.bound.has_filter:
        misses = existence.deny_absent(batch, misses)
    if misses:
        turn.fill(batch, misses)
    if written:
        turn.load_alone(batch, written, Reason.OWN_WRITE)
    if batch.bound.has_filter:
        existence.note_absent(batch)


def _overrule_hits(turn: Turn, batch: BatchRead, keys: Sequence[KeyAndId], reason: Reason) -> None:
    """Serve from the database after all. In shadow mode, count what the cache would have done."""
    answers = batch.answers
    hits = {
        key_id: answer.entry
        for key_id, answer in answers.items()
        if answer.outcome not in (Outcome.MISS, Outcome.BYPASS)
    }
    for key_id in hits:
        del answers[key_id]
    if misses := [Miss(key, key_id, reason, None) for key, key_id in keys if key_id in hits]:
        turn.load_alone(batch, misses, reason)
    if reason is not Reason.SHADOW:
        return
    batch.events["shadow_hits"] += len(hits)
    for key_id, (loaded, outcome, *_) in list(answers.items()):
        if outcome is Outcome.MISS:  # It filled the cache, but nobody expected a hit.
            answers[key_id] = Answer(loaded, Outcome.BYPASS, reason)
        cached = hits.get(key_id)
        if cached is None or batch.bound.source.same(cached.raw, loaded.raw):
            continue
        # A write may have landed between the two reads, so catch up before counting it.
        if batch.bound.database.catch_up_now(batch.state) and batch.is_valid(cached):
            batch.events["shadow_mismatches"] += 1
