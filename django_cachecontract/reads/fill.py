"""Handles misses so that each key is loaded once, however many readers want it.

A reader first deals with every key that is its own to load, and only then waits for others, so
batches can't deadlock. Every wait ends at a deadline, after which the reader loads for itself.
"""

from __future__ import annotations

import threading
from contextlib import suppress

from .. import clock
from ..backends.redis.ledger import new_owner
from ..conf import config
from . import codec, flights, loading
from .batch import BatchRead, KeyLookup
from .flights import Flight

SHORTEST_POLL, LONGEST_POLL = 0.002, 0.05
# In leases. Each is longer than the last, so that one reader can take over and serve the rest.
LEASE_WAIT, FLIGHT_WAIT, TOTAL_WAIT = 1.25, 1.5, 2
#: When this many other processes have held a lease and left nothing usable, the value is too large
#: to store, changes faster than it loads, or fails. Queueing for the lease would only add delay.
MAX_HOLDERS = 2


def fill(batch: BatchRead, wanted: list[KeyLookup]) -> None:
    # A slow load is worth a longer wait, but not without end.
    lease = config().LOAD_WAIT
    lease = min(max(lease, 2 * batch.bound.workload.load_seconds), 10 * lease)
    began = clock.now()
    deadline = began + TOTAL_WAIT * lease
    while wanted:
        theirs = _take_off(batch, wanted, lease, min(clock.now() + LEASE_WAIT * lease, deadline))
        for each, flight in theirs:
            overdue = flight.started + FLIGHT_WAIT * lease
            if flight.wait(min(overdue, deadline) - clock.now()):
                _take_result(batch, each, flight, began)
            elif overdue <= deadline:
                flight.abandon()
        wanted = [each for each, _ in theirs if each.entry is None]
        if wanted and clock.now() >= deadline:
            batch.events["wait_timeouts"] += len(wanted)
            return loading.load(batch, wanted)


def _take_off(
    batch: BatchRead, wanted: list[KeyLookup], lease: float, deadline: float
) -> list[tuple[KeyLookup, Flight]]:
    """Answer the keys that no other thread is loading. Returns the rest, with their flights."""
    scoped_cache, stale = batch.scoped_cache, batch.contract.stale_while_revalidate
    mine, nested, theirs = [], [], []
    try:
        for each in wanted:
            flight, is_pilot = flights.board(
                (scoped_cache.prefix, scoped_cache.partition_name, each.id)
            )
            if is_pilot:
                each.flight = flight
                mine.append(each)
            elif flight.pilot == threading.get_ident():
                nested.append(each)  # A loader wants a key of its own batch, which it has leased.
            elif not batch.fall_back(each, may_be_stale=stale, reason="revalidating"):
                theirs.append((each, flight))
        if nested:
            loading.load(batch, nested)
        _fly(batch, mine, lease, deadline)
    finally:
        for each in mine:
            each.land(None)
    return theirs


def _take_result(batch: BatchRead, wanted: KeyLookup, flight: Flight, asked: float) -> None:
    entry = flight.entry
    if entry is None or not batch.state.dependency_keys.isdisjoint(entry.dependency_keys):
        return
    # A load that began after this read did is as good as its own, even if a write has overtaken it.
    # The cached values that its loader read must be fresh enough for this scope too.
    is_as_good = flight.loaded > asked and flight.synced > batch.scoped_cache.sequence
    if is_as_good or (batch.prove() and batch.is_usable(entry)):
        batch.events["coalesced"] += 1
        batch.answer(wanted, entry, "process")


def _fly(batch: BatchRead, wanted: list[KeyLookup], lease: float, deadline: float) -> None:
    stale, pause = batch.contract.stale_while_revalidate, SHORTEST_POLL
    owner = new_owner()
    wanted = [each for each in wanted if not _was_just_filled(batch, each)]
    while wanted:
        try:
            mine: list[KeyLookup] = []
            elsewhere: list[KeyLookup] = []
            unasked = wanted
            while unasked:
                unasked = _fetch(batch, unasked, owner, lease, mine, elsewhere)
            if mine:
                loading.load(batch, mine, owner)
        finally:
            loading.share(batch, [], wanted, owner)
        wanted = [
            each
            for each in elsewhere
            if not batch.fall_back(each, may_be_stale=stale, reason="revalidating")
        ]
        if wanted and clock.now() >= deadline:
            batch.events["wait_timeouts"] += len(wanted)
            return loading.load(batch, wanted)
        if wanted:
            batch.events["lease_waits"] += pause == SHORTEST_POLL
            clock.sleep(pause)
            pause = min(pause * 1.5, LONGEST_POLL)


def _was_just_filled(batch: BatchRead, wanted: KeyLookup) -> bool:
    """Another flight may have landed between our look at memory and our boarding."""
    entry = batch.scoped_cache.in_memory(wanted.id)
    if entry is None or entry is wanted.previous:
        return False
    if not (batch.prove() and batch.is_usable(entry)):
        return False
    batch.answer(wanted, entry, "process")
    return True


def _fetch(
    batch: BatchRead,
    wanted: list[KeyLookup],
    owner: int,
    lease: float,
    mine: list[KeyLookup],
    elsewhere: list[KeyLookup],
) -> list[KeyLookup]:
    """Answer from Redis, and sort the rest into those to load and those to wait for.

    Returns those that Redis's reply had no room for.
    """
    started, fetched = clock.now(), None
    if batch.follower.stamp.position:
        for each in wanted:
            each.redis_key = each.redis_key or batch.scoped_cache.redis_key(each.id)
        # A refresh is satisfied only by an entry that outlives the one in hand.
        old = [each.previous for each in wanted if each.refreshing and each.previous]
        min_ttl = max((e.expires - started + batch.ttl_of(e) / 100 for e in old), default=0)
        fetched = batch.follower.fetch([w.redis_key for w in wanted], owner, lease, min_ttl)
    sequence, found = fetched or (0, [])
    for each, (reply, _) in zip(wanted, found, strict=False):
        each.leased = reply == owner
    if not batch.prove():
        for each in wanted:
            each.unfit = "unproven"
        sequence = 0
    if not sequence:
        mine += wanted
        return []

    for each, (reply, number) in zip(wanted, found, strict=False):
        if isinstance(reply, bytes):
            if not _adopt(batch, each, reply, sequence, started + number / 1000):
                mine.append(each)
            continue
        if number and each.reason == "cold":
            each.reason = "invalidated"
        if not each.leased and reply not in each.holders:
            each.holders += (reply,)
        (mine if each.leased or len(each.holders) > MAX_HOLDERS else elsewhere).append(each)
    return wanted[len(found) :]


def _adopt(batch: BatchRead, wanted: KeyLookup, blob: bytes, sequence: int, expires: float) -> bool:
    """Answer with an entry from Redis, if it can be read and still holds."""
    entry = None
    if unsealed := codec.unseal(wanted.redis_key, blob):
        names, raw, load_seconds = unsealed
        with suppress(Exception):  # A loader's result may need another release's classes.
            entry = batch.new_entry(wanted, raw, names, sequence=sequence, fresh_as_of=clock.NEVER)
    if entry is None:
        batch.events["undecodable"] += 1
        return False
    batch.set_expiry(entry, min(expires, clock.now() + batch.ttl_of(entry)), load_seconds)
    if not batch.is_usable(entry):
        return False
    batch.scoped_cache.keep_in_memory(wanted.id, entry)
    batch.answer(wanted, entry, "redis")
    return True
