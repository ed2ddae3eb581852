"""Loads values from the database, and stores those that are safe to share."""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import ContextVar
from time import perf_counter

from django.core.exceptions import MultipleObjectsReturned, ObjectDoesNotExist

from .. import clock
from ..conf import config
from ..declarations.changes import EVERYTHING
from ..exceptions import InvalidKey, ListTooLong, TenantRequired, UndeclaredDependency
from ..stores.memory import Entry
from ..stores.transactions import Sight, Stamp
from . import codec
from .binding import Workload
from .sources import Loaded
from .wanted import Reading, Wanted

#: Each process adds at most this many misses to Redis, per contract and ``negative_ttl``.
MAX_SHARED_NEGATIVES = 10_000
#: These are answers or mistakes, not failures that a stale value should hide.
_NOT_FAILURES = (
    InvalidKey, ListTooLong, MultipleObjectsReturned, ObjectDoesNotExist, TenantRequired,
    UndeclaredDependency,
)  # fmt: skip
#: The contracts whose loads the current code is part of.
_under_way: ContextVar[tuple[Workload, ...]] = ContextVar("cachecontract_loading", default=())


def load(reading: Reading, wanted: Sequence[Wanted], owner: int = 0) -> None:
    """Answer each from the database, and release the leases that ``owner`` holds on them."""
    blobs: list[tuple[bytes, bytes, int]] = []
    workload, outer = reading.binding.workload, _under_way.get()
    permits, permitted = workload.permits, False
    token = _under_way.set((*outer, workload))
    try:
        todo = list(wanted)
        # A loader that reads its own contract must not wait for the permit that it holds.
        if workload not in outer and not (permitted := permits.acquire(blocking=False)):
            reading.events["throttled"] += 1
            stale = reading.contract.stale_while_revalidate
            todo = [w for w in todo if not reading.fall_back(w, may_be_stale=stale, reason="busy")]
            # Past the deadline it loads all the same: no read fails for want of a permit.
            permitted = bool(todo) and permits.acquire(timeout=config().LOAD_WAIT)
            if todo and not permitted:
                reading.events["wait_timeouts"] += len(todo)
        if todo:
            _load(reading, todo, blobs)
    finally:
        _under_way.reset(token)
        if permitted:
            permits.release()
        share(reading, blobs, wanted, owner)


def share(
    reading: Reading, blobs: list[tuple[bytes, bytes, int]], wanted: Sequence[Wanted], owner: int
) -> None:
    leased = [each.redis_key for each in wanted if each.leased]
    for each in wanted:
        each.leased = False
    if (blobs or leased) and (ledger := reading.follower.ledger):
        ledger.store(blobs, leased, owner, reading.binding.counts.note_failed_stores)


def _load(reading: Reading, wanted: list[Wanted], blobs: list[tuple[bytes, bytes, int]]) -> None:
    binding, transaction = reading.binding, reading.transaction
    try:
        binding.database.refresh_for_load(transaction)
        stamp, started = moment_of_load(reading)
        synced, proof = reading.follower.synced, reading.follower.proof
        began = perf_counter()
        results = binding.source.load(reading.request, [each.key for each in wanted])
    except _NOT_FAILURES:
        raise
    except Exception:
        reading.events["load_errors"] += 1
        allowed = reading.contract.stale_if_error
        # Hiding the error would let a transaction that it has aborted end without one.
        if transaction.is_open and transaction.has_failed:
            raise
        if not all(reading.fall_back(w, may_be_stale=allowed, reason="error") for w in wanted):
            raise
        return
    seconds = perf_counter() - began
    binding.workload.load_seconds = seconds
    reading.events["loads"] += 1
    reading.events["loaded_keys"] += len(wanted)
    reading.events["load_micros"] += int(seconds * 1e6)

    unfit = None
    if stamp is None or binding.database.follower is not reading.follower:
        unfit = "old snapshot"
    elif may_hold_unseen_writes(reading):
        unfit = "own write"
    for each, loaded in zip(wanted, results, strict=True):
        each.unfit = each.unfit or unfit or loaded.unfit
        entry, body = _entry(reading, each, loaded, stamp, started, seconds)
        if each.unfit:
            reading.answer(each, entry, "bypass", each.unfit)
            continue
        if EVERYTHING in loaded.names:  # Computed from cached values, and no younger than they are.
            entry.proof = min(started, proof)
        if each.flight:
            each.flight.loaded, each.flight.synced = started, synced
        if len(body) > reading.contract.max_bytes or len(entry.names) > codec.MAX_NAMES:
            each.reason = "too large"
        elif entry.expires > started:
            reading.access.shelve(each.id, entry)
            reading.events["stored"] += 1
            reading.events["stored_bytes"] += len(body)
            left, position = int((entry.expires - clock.now()) * 1000), stamp and stamp.position
            if position and each.redis_key and left > 0 and _has_room(reading, entry):
                blob = codec.seal(each.redis_key, position, entry.names, body)
                blobs.append((each.redis_key, blob, left))
        reading.answer(each, entry, "miss")


def _entry(
    reading: Reading,
    wanted: Wanted,
    loaded: Loaded,
    stamp: Stamp | None,
    started: float,
    seconds: float,
) -> tuple[Entry, bytes]:
    names = reading.names_of(wanted)
    if loaded.names:
        names = [*dict.fromkeys([*names, *loaded.names])]
    if not reading.transaction.names.isdisjoint(names):
        wanted.unfit = "own write"
    origin = reading.access.origin(wanted.key)
    body = b"" if wanted.unfit else codec.serialise(loaded.raw, seconds, origin)
    tick = stamp.tick if stamp else 0
    entry = reading.new_entry(wanted, loaded.raw, names, tick=tick, proof=started)
    reading.set_expiry(entry, min(started + reading.lifetime(entry), loaded.expires), seconds)
    return entry, body


def moment_of_load(reading: Reading) -> tuple[Stamp | None, float]:
    """A stamp and a time, such that the next statement sees every commit before them."""
    transaction = reading.transaction
    stamp, now, began = reading.follower.stamp, clock.now(), transaction.began
    if began is None or reading.binding.database.is_sandbox:  # Nobody else writes to a sandbox.
        return stamp, now
    if began.stamp != stamp and transaction.sight() is Sight.LATEST:
        return stamp, now
    return began.stamp, began.time


def may_hold_unseen_writes(reading: Reading) -> bool:
    """Whether a trigger or a procedure may have changed the rows, inside this very transaction."""
    transaction = reading.transaction
    if not (reading.contract.outside_writers and transaction.is_open):
        return False
    if reading.binding.database.is_sandbox:
        return False
    written = transaction.dialect.has_written(transaction.query)
    return bool(transaction.pending) if written is None else written


def _has_room(reading: Reading, entry: Entry) -> bool:
    if entry.raw != ():  # An empty list is as easily made up as a missing row.
        return True
    workload, now = reading.binding.workload, clock.now()
    since, count = workload.negatives
    if now - since > reading.contract.negative_ttl:
        since, count = now, 0
    workload.negatives = (since, count + 1)
    if count >= MAX_SHARED_NEGATIVES:
        reading.events["negatives_capped"] += 1
    return count < MAX_SHARED_NEGATIVES
