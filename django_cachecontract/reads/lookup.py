"""A read that needs more than memory: the freshness check, the switches, and each tier in turn."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from time import perf_counter

from .. import clock
from ..backends.connection_state import ConnectionState
from ..backends.memory import Entry, memory
from ..planning.plans import Key
from . import events, existence, loading
from .batch import BatchRead, KeyLookup
from .bound_contract import ON, SHADOW
from .computed import computing
from .fill import fill
from .scoped_cache import CHUNK, ScopedCache


def read(
    scoped_cache: ScopedCache,
    state: ConnectionState,
    keys: Sequence[tuple[Key, Key]],
    rebind: Callable[[], None],
    *,
    refresh_within: float | None = None,
) -> list[Entry]:
    """An entry for each ``(key, id)``. Those that expire in ``refresh_within`` are loaded again."""
    began = perf_counter()
    outer = computing.get()
    token = computing.set(None)  # Our own queries aren't the loader's.
    wanted = [KeyLookup(key, key_id) for key, key_id in keys]
    try:
        size = max(1, CHUNK // max(1, len(keys[0][0])))
        for start in range(0, len(wanted), size):
            _read_chunk(scoped_cache, state, wanted[start : start + size], rebind, refresh_within)
    finally:
        computing.reset(token)

    entries, counts = [], scoped_cache.counts
    if refresh_within is not None:  # Nobody asked for these, so they are neither hits nor misses.
        counts.events["refreshed"] += len(wanted)
        return [each.entry for each in wanted if each.entry]
    for each in wanted:
        entry, outcome = each.entry, each.outcome
        assert entry is not None
        entries.append(entry)
        setattr(counts, outcome, getattr(counts, outcome) + 1)
        scoped_cache.oldest = min(scoped_cache.oldest, entry.fresh_as_of)
        if outcome not in ("memo", "process"):
            reason = "" if outcome == "redis" else each.reason
            scoped_cache.outcomes = {*(scoped_cache.outcomes or ()), (outcome, reason)}
            if reason:
                counts.events[f"{outcome}:{reason}"] += 1
        if outcome != "memo" and each.unfit is None:
            scoped_cache.remember(each.id, entry)
        if outer:
            outer.inherit(entry, each.unfit)
    seconds = perf_counter() - began
    scoped_cache.seconds += seconds
    for listener in events.listeners:
        listener(_describe(scoped_cache, wanted, entries, seconds))
    return entries


def _read_chunk(
    scoped_cache: ScopedCache,
    state: ConnectionState,
    wanted: list[KeyLookup],
    rebind: Callable[[], None],
    refresh_within: float | None,
) -> None:
    batch = BatchRead(scoped_cache, state)
    proven = True
    # With nothing in memory to judge, the fetch from Redis does the freshness check on its way.
    if scoped_cache.mode in (ON, SHADOW) and (
        not batch.follower.stamp.position
        or any(each.id in scoped_cache.memo or scoped_cache.in_memory(each.id) for each in wanted)
    ):
        proven = batch.prove()
    if scoped_cache.bound.is_outdated or scoped_cache.mode not in (ON, SHADOW):
        was_serving = scoped_cache.mode in (ON, SHADOW)
        rebind()
        batch, follower = BatchRead(scoped_cache, state), batch.follower
        if scoped_cache.mode in (ON, SHADOW) and not (was_serving and follower is batch.follower):
            proven = batch.prove()
    state.use_watches(scoped_cache.bound.catalog.watches)

    obstacle = None if scoped_cache.mode in (ON, SHADOW) else scoped_cache.mode
    catalog = scoped_cache.bound.catalog
    if not obstacle and not (proven and catalog.checked >= catalog.changed):
        obstacle = "unproven"
    for each in wanted:
        _look_in_memory(batch, each, obstacle, refresh_within)

    missing = [each for each in wanted if each.entry is None and not each.unfit]
    filtered = getattr(batch.contract, "existence_filter", False)
    if missing and filtered:
        existence.deny_absent(batch, missing)
        missing = [each for each in missing if each.entry is None]
    if missing:
        fill(batch, missing)
    if uncacheable := [each for each in wanted if each.entry is None]:
        loading.load(batch, uncacheable)
    if filtered and (
        absent := sum(w.outcome == "miss" and w.entry.absent for w in missing if w.entry)
    ):
        existence.note_absent(batch, absent)
    if scoped_cache.bound.is_outdated and missing:
        rebind()  # The round trip that fetched them may have brought news of a switch.
    if scoped_cache.mode is not ON:
        _overrule_hits(batch, wanted)


def _look_in_memory(
    batch: BatchRead, wanted: KeyLookup, obstacle: str | None, refresh_within: float | None
) -> None:
    scoped_cache, now = batch.scoped_cache, clock.now()
    remembered = scoped_cache.memo.get(wanted.id)
    in_memory = scoped_cache.in_memory(wanted.id)
    wanted.unfit = obstacle
    for entry, outcome in ((remembered, "memo"), (in_memory, "process")):
        if entry is None or obstacle not in (None, "unproven"):
            continue
        wanted.previous = entry
        if obstacle:
            continue
        if not batch.is_usable(entry):
            wanted.reason = "expired" if now >= entry.expires else "invalidated"
        elif now + (refresh_within or 0) >= entry.refresh_at:
            wanted.refreshing, wanted.reason = True, "refreshed early"
        elif batch.prove() and batch.is_usable(entry):  # Proving may bring news of it.
            entry.hits += outcome == "process" and refresh_within is None
            batch.answer(wanted, entry, outcome)
            return
    if wanted.previous is None and hash((scoped_cache.prefix, wanted.id)) in memory().evicted:
        wanted.reason = "evicted"
    written = batch.state.dependency_keys
    if written and not obstacle and not written.isdisjoint(batch.dependency_keys_of(wanted)):
        wanted.unfit = "own write"


def _overrule_hits(batch: BatchRead, wanted: list[KeyLookup]) -> None:
    """Serve from the database after all. In shadow mode, count what the cache would have done."""
    hits = [each for each in wanted if each.outcome in ("memo", "process", "redis", "stale")]
    cached, mode = [each.entry for each in hits], batch.scoped_cache.mode
    for each in hits:
        each.entry, each.previous, each.unfit = None, None, mode
    if hits:
        loading.load(batch, hits)
    if mode != SHADOW:
        return
    for each in wanted:
        if each.outcome == "miss":  # It filled the cache, but nobody expected a hit.
            each.outcome, each.reason = "bypass", SHADOW
    batch.events["shadow_hits"] += len(hits)
    for each, entry in zip(hits, cached, strict=True):
        if not (entry and each.entry) or batch.bound.source.same(entry.raw, each.entry.raw):
            continue
        # A write may have landed between the two reads, so catch up before counting it.
        if batch.bound.database.catch_up_now(batch.state) and batch.is_usable(entry):
            batch.events["shadow_mismatches"] += 1


def _describe(
    scoped_cache: ScopedCache, wanted: list[KeyLookup], entries: list[Entry], seconds: float
) -> events.Read:
    uncached = ("miss", "bypass", "stale")
    return events.Read(
        contract=scoped_cache.bound.contract,
        outcomes=dict(Counter(each.outcome for each in wanted)),
        reasons=tuple(sorted({each.reason for each in wanted if each.outcome in uncached})),
        age=clock.now() - min(entry.fresh_as_of for entry in entries),
        seconds=seconds,
    )
