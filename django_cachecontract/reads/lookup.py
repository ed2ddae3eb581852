"""A read that needs more than memory: the freshness check, the switches, and each tier in turn."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from time import perf_counter

from .. import clock
from ..declarations.plans import Key
from ..stores.memory import Entry, memory
from ..stores.transactions import Transaction
from . import events, existence, loading
from .access import CHUNK, Access
from .binding import ON, SHADOW
from .computed import computing
from .fill import fill
from .wanted import Reading, Wanted


def read(
    access: Access,
    transaction: Transaction,
    keys: Sequence[tuple[Key, Key]],
    rebind: Callable[[], None],
    *,
    refresh_within: float | None = None,
) -> list[Entry]:
    """An entry for each ``(key, id)``. Those that expire in ``refresh_within`` are loaded again."""
    began = perf_counter()
    outer = computing.get()
    token = computing.set(None)  # Our own queries aren't the loader's.
    wanted = [Wanted(key, key_id) for key, key_id in keys]
    try:
        size = max(1, CHUNK // max(1, len(keys[0][0])))
        for start in range(0, len(wanted), size):
            _read_chunk(access, transaction, wanted[start : start + size], rebind, refresh_within)
    finally:
        computing.reset(token)

    entries, counts = [], access.counts
    if refresh_within is not None:  # Nobody asked for these, so they are neither hits nor misses.
        counts.events["refreshed"] += len(wanted)
        return [each.entry for each in wanted if each.entry]
    for each in wanted:
        entry, outcome = each.entry, each.outcome
        assert entry is not None
        entries.append(entry)
        setattr(counts, outcome, getattr(counts, outcome) + 1)
        access.oldest = min(access.oldest, entry.proof)
        if outcome not in ("memo", "process"):
            reason = "" if outcome == "redis" else each.reason
            access.outcomes = {*(access.outcomes or ()), (outcome, reason)}
            if reason:
                counts.events[f"{outcome}:{reason}"] += 1
        if outcome != "memo" and each.unfit is None:
            access.remember(each.id, entry)
        if outer:
            outer.inherit(entry, each.unfit)
    seconds = perf_counter() - began
    access.seconds += seconds
    for listener in events.listeners:
        listener(_describe(access, wanted, entries, seconds))
    return entries


def _read_chunk(
    access: Access,
    transaction: Transaction,
    wanted: list[Wanted],
    rebind: Callable[[], None],
    refresh_within: float | None,
) -> None:
    reading = Reading(access, transaction)
    proven = True
    # With nothing in memory to judge, the fetch from Redis does the freshness check on its way.
    if access.mode in (ON, SHADOW) and (
        not reading.follower.stamp.position
        or any(each.id in access.memo or access.shelved(each.id) for each in wanted)
    ):
        proven = reading.prove()
    if access.binding.is_outdated or access.mode not in (ON, SHADOW):
        was_serving = access.mode in (ON, SHADOW)
        rebind()
        reading, follower = Reading(access, transaction), reading.follower
        if access.mode in (ON, SHADOW) and not (was_serving and follower is reading.follower):
            proven = reading.prove()
    transaction.use_watches(access.binding.catalog.watches)

    obstacle = None if access.mode in (ON, SHADOW) else access.mode
    catalog = access.binding.catalog
    if not obstacle and not (proven and catalog.checked >= catalog.changed):
        obstacle = "unproven"
    for each in wanted:
        _look_in_memory(reading, each, obstacle, refresh_within)

    missing = [each for each in wanted if each.entry is None and not each.unfit]
    filtered = getattr(reading.contract, "existence_filter", False)
    if missing and filtered:
        existence.deny_absent(reading, missing)
        missing = [each for each in missing if each.entry is None]
    if missing:
        fill(reading, missing)
    if uncacheable := [each for each in wanted if each.entry is None]:
        loading.load(reading, uncacheable)
    if filtered and (
        absent := sum(w.outcome == "miss" and w.entry.absent for w in missing if w.entry)
    ):
        existence.note_absent(reading, absent)
    if access.binding.is_outdated and missing:
        rebind()  # The round trip that fetched them may have brought news of a switch.
    if access.mode is not ON:
        _overrule_hits(reading, wanted)


def _look_in_memory(
    reading: Reading, wanted: Wanted, obstacle: str | None, refresh_within: float | None
) -> None:
    access, now = reading.access, clock.now()
    remembered = access.memo.get(wanted.id)
    shelved = access.shelved(wanted.id)
    wanted.unfit = obstacle
    for entry, outcome in ((remembered, "memo"), (shelved, "process")):
        if entry is None or obstacle not in (None, "unproven"):
            continue
        wanted.previous = entry
        if obstacle:
            continue
        if not reading.is_usable(entry):
            wanted.reason = "expired" if now >= entry.expires else "invalidated"
        elif now + (refresh_within or 0) >= entry.refresh_at:
            wanted.refreshing, wanted.reason = True, "refreshed early"
        elif reading.prove() and reading.is_usable(entry):  # Proving may bring news of it.
            entry.hits += outcome == "process" and refresh_within is None
            reading.answer(wanted, entry, outcome)
            return
    if wanted.previous is None and hash((access.prefix, wanted.id)) in memory().evicted:
        wanted.reason = "evicted"
    written = reading.transaction.names
    if written and not obstacle and not written.isdisjoint(reading.names_of(wanted)):
        wanted.unfit = "own write"


def _overrule_hits(reading: Reading, wanted: list[Wanted]) -> None:
    """Serve from the database after all. In shadow mode, count what the cache would have done."""
    hits = [each for each in wanted if each.outcome in ("memo", "process", "redis", "stale")]
    cached, mode = [each.entry for each in hits], reading.access.mode
    for each in hits:
        each.entry, each.previous, each.unfit = None, None, mode
    if hits:
        loading.load(reading, hits)
    if mode != SHADOW:
        return
    for each in wanted:
        if each.outcome == "miss":  # It filled the cache, but nobody expected a hit.
            each.outcome, each.reason = "bypass", SHADOW
    reading.events["shadow_hits"] += len(hits)
    for each, entry in zip(hits, cached, strict=True):
        if not (entry and each.entry) or reading.binding.source.same(entry.raw, each.entry.raw):
            continue
        # A write may have landed between the two reads, so catch up before counting it.
        if reading.binding.database.catch_up_now(reading.transaction) and reading.is_usable(entry):
            reading.events["shadow_mismatches"] += 1


def _describe(
    access: Access, wanted: list[Wanted], entries: list[Entry], seconds: float
) -> events.Read:
    uncached = ("miss", "bypass", "stale")
    return events.Read(
        contract=access.binding.contract,
        outcomes=dict(Counter(each.outcome for each in wanted)),
        reasons=tuple(sorted({each.reason for each in wanted if each.outcome in uncached})),
        age=clock.now() - min(entry.proof for entry in entries),
        seconds=seconds,
    )
