"""Loads values from the database, and stores those that are safe to share."""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import ContextVar
from time import perf_counter

from django.core.exceptions import MultipleObjectsReturned, ObjectDoesNotExist

from .. import clock
from ..backends.connection_state import Sight, Stamp
from ..backends.memory import Entry
from ..conf import config
from ..exceptions import InvalidKey, ListTooLong, TenantRequired, UndeclaredDependency
from ..planning.dependency_keys import EVERYTHING
from . import codec
from .batch import BatchRead, KeyLookup
from .bound_contract import Workload
from .sources import Loaded

#: Each process adds at most this many misses to Redis, per contract and ``negative_ttl``.
MAX_SHARED_NEGATIVES = 10_000
#: These are answers or mistakes, not failures that a stale value should hide.
_NOT_FAILURES = (
    InvalidKey, ListTooLong, MultipleObjectsReturned, ObjectDoesNotExist, TenantRequired,
    UndeclaredDependency,
)  # fmt: skip
#: The contracts whose loads the current code is part of.
_under_way: ContextVar[tuple[Workload, ...]] = ContextVar("cachecontract_loading", default=())


def load(batch: BatchRead, wanted: Sequence[KeyLookup], owner: int = 0) -> None:
    """Answer each from the database, and release the leases that ``owner`` holds on them."""
    blobs: list[tuple[bytes, bytes, int]] = []
    workload, outer = batch.bound.workload, _under_way.get()
    permits, permitted = workload.permits, False
    token = _under_way.set((*outer, workload))
    try:
        todo = list(wanted)
        # A loader that reads its own contract must not wait for the permit that it holds.
        if workload not in outer and not (permitted := permits.acquire(blocking=False)):
            batch.events["throttled"] += 1
            stale = batch.contract.stale_while_revalidate
            todo = [w for w in todo if not batch.fall_back(w, may_be_stale=stale, reason="busy")]
            # Past the deadline it loads all the same: no read fails for want of a permit.
            permitted = bool(todo) and permits.acquire(timeout=config().LOAD_WAIT)
            if todo and not permitted:
                batch.events["wait_timeouts"] += len(todo)
        if todo:
            _load(batch, todo, blobs)
    finally:
        _under_way.reset(token)
        if permitted:
            permits.release()
        share(batch, blobs, wanted, owner)


def share(
    batch: BatchRead, blobs: list[tuple[bytes, bytes, int]], wanted: Sequence[KeyLookup], owner: int
) -> None:
    leased = [each.redis_key for each in wanted if each.leased]
    for each in wanted:
        each.leased = False
    if (blobs or leased) and (ledger := batch.follower.ledger):
        ledger.store(blobs, leased, owner, batch.bound.counts.note_failed_stores)


def _load(batch: BatchRead, wanted: list[KeyLookup], blobs: list[tuple[bytes, bytes, int]]) -> None:
    bound, state = batch.bound, batch.state
    try:
        bound.database.refresh_for_load(state)
        stamp, started = moment_of_load(batch)
        synced, fresh_as_of = batch.follower.synced, batch.follower.fresh_as_of
        began = perf_counter()
        results = bound.source.load(batch.request, [each.key for each in wanted])
    except _NOT_FAILURES:
        raise
    except Exception:
        batch.events["load_errors"] += 1
        allowed = batch.contract.stale_if_error
        # Hiding the error would let a transaction that it has aborted end without one.
        if state.is_open and state.has_failed:
            raise
        if not all(batch.fall_back(w, may_be_stale=allowed, reason="error") for w in wanted):
            raise
        return
    seconds = perf_counter() - began
    bound.workload.load_seconds = seconds
    batch.events["loads"] += 1
    batch.events["loaded_keys"] += len(wanted)
    batch.events["load_micros"] += int(seconds * 1e6)

    unfit = None
    if stamp is None or bound.database.follower is not batch.follower:
        unfit = "old snapshot"
    elif may_hold_unseen_writes(batch):
        unfit = "own write"
    for each, loaded in zip(wanted, results, strict=True):
        each.unfit = (
            each.unfit
            or unfit
            or getattr(loaded, "unfit", None)
            or getattr(loaded, "refusal", None)
        )
        entry, body = _entry(batch, each, loaded, stamp, started, seconds)
        if each.unfit:
            batch.answer(each, entry, "bypass", each.unfit)
            continue
        if (
            EVERYTHING in loaded.dependency_keys
        ):  # Computed from cached values, and no younger than they are.
            entry.fresh_as_of = min(started, fresh_as_of)
        if each.flight:
            each.flight.loaded, each.flight.synced = started, synced
        if (
            len(body) > batch.contract.max_bytes
            or len(entry.dependency_keys) > codec.MAX_DEPENDENCY_KEYS
        ):
            each.reason = "too large"
        elif entry.expires > started:
            batch.scoped_cache.keep_in_memory(each.id, entry)
            batch.events["stored"] += 1
            batch.events["stored_bytes"] += len(body)
            left, position = int((entry.expires - clock.now()) * 1000), stamp and stamp.position
            if position and each.redis_key and left > 0 and _has_room(batch, entry):
                blob = codec.seal(each.redis_key, position, entry.dependency_keys, body)
                blobs.append((each.redis_key, blob, left))
        batch.answer(each, entry, "miss")


def _entry(
    batch: BatchRead,
    wanted: KeyLookup,
    loaded: Loaded,
    stamp: Stamp | None,
    started: float,
    seconds: float,
) -> tuple[Entry, bytes]:
    names = batch.dependency_keys_of(wanted)
    if loaded.dependency_keys:
        names = [*dict.fromkeys([*names, *loaded.dependency_keys])]
    if not batch.state.dependency_keys.isdisjoint(names):
        wanted.unfit = "own write"
    origin = batch.scoped_cache.origin(wanted.key)
    body = b"" if wanted.unfit else codec.serialise(loaded.raw, seconds, origin)
    sequence = stamp.sequence if stamp else 0
    entry = batch.new_entry(wanted, loaded.raw, names, sequence=sequence, fresh_as_of=started)
    batch.set_expiry(entry, min(started + batch.lifetime(entry), loaded.expires), seconds)
    return entry, body


def moment_of_load(batch: BatchRead) -> tuple[Stamp | None, float]:
    """A stamp and a time, such that the next statement sees every commit before them."""
    state = batch.state
    stamp, now, began = batch.follower.stamp, clock.now(), state.began
    if began is None or batch.bound.database.is_sandbox:  # Nobody else writes to a sandbox.
        return stamp, now
    if began.stamp != stamp and state.sight() is Sight.LATEST:
        return stamp, now
    return began.stamp, began.time


def may_hold_unseen_writes(batch: BatchRead) -> bool:
    """Whether a trigger or a procedure may have changed the rows, inside this very transaction."""
    state = batch.state
    if not (batch.contract.outside_writers and state.is_open):
        return False
    if batch.bound.database.is_sandbox:
        return False
    written = state.dialect.has_written(state.query)
    return bool(state.pending) if written is None else written


def _has_room(batch: BatchRead, entry: Entry) -> bool:
    if entry.raw != ():  # An empty list is as easily made up as a missing row.
        return True
    workload, now = batch.bound.workload, clock.now()
    since, count = workload.negatives
    if now - since > batch.contract.negative_ttl:
        since, count = now, 0
    workload.negatives = (since, count + 1)
    if count >= MAX_SHARED_NEGATIVES:
        batch.events["negatives_capped"] += 1
    return count < MAX_SHARED_NEGATIVES
