"""Handles misses so that each key is loaded once, however many readers want it.

A reader first deals with every key that is its own to load, and only then waits for others, so
batches can't deadlock. Every wait ends at one deadline, after which the reader loads for itself.
"""

from __future__ import annotations

import os
import threading

from .. import clock
from ..conf import config
from ..stores.ledger import LEASED
from . import codec, flights, loading
from .wanted import Reading, Wanted

SHORTEST_POLL, LONGEST_POLL = 0.002, 0.05


def fill(reading: Reading, wanted: list[Wanted]) -> None:
    # A slow load is worth a longer wait, but not without end.
    patience = config().LOAD_WAIT
    patience = min(max(patience, 2 * reading.binding.workload.load_seconds), 10 * patience)
    deadline = clock.now() + patience
    stale = reading.contract.stale_while_revalidate
    while wanted:
        mine, theirs = [], []
        try:
            for each in wanted:
                flight, is_pilot = flights.board(
                    (reading.access.prefix, reading.access.shelf_name, each.id)
                )
                if is_pilot:
                    each.flight = flight
                    mine.append(each)
                elif flight.pilot == threading.get_ident():
                    mine.append(
                        each
                    )  # A loader is asking for its own key, or a hook for its caller's.
                elif not reading.fall_back(each, may_be_stale=stale, reason="revalidating"):
                    theirs.append((each, flight))
            _fly(reading, mine, deadline, patience)
        finally:
            for each in mine:
                reading.land(each, None)

        for each, flight in theirs:
            # The pilot itself waits until the deadline, so allow for its load after that.
            if not flight.wait(deadline + patience / 2 - clock.now()):
                flight.abandon()
            elif (entry := flight.entry) and reading.prove() and reading.is_usable(entry):
                reading.events["coalesced"] += 1
                reading.answer(each, entry, "process")
        wanted = [each for each, _ in theirs if each.entry is None]
        if wanted and clock.now() > deadline + patience:
            reading.events["wait_timeouts"] += len(wanted)
            loading.load(reading, wanted)
            return


def _fly(reading: Reading, wanted: list[Wanted], deadline: float, lease: float) -> None:
    stale, pause = reading.contract.stale_while_revalidate, SHORTEST_POLL
    owner = os.urandom(8)
    wanted = [each for each in wanted if not _was_just_filled(reading, each)]
    while wanted:
        elsewhere: list[Wanted] = []
        try:
            elsewhere = _fetch(reading, wanted, owner, lease)
            waiting = set(map(id, elsewhere))
            if mine := [w for w in wanted if w.entry is None and id(w) not in waiting]:
                loading.load(reading, mine, owner)
        finally:
            loading.share(reading, [], wanted, owner)
        wanted = [
            each
            for each in elsewhere
            if not reading.fall_back(each, may_be_stale=stale, reason="revalidating")
        ]
        if wanted and clock.now() > deadline:
            reading.events["wait_timeouts"] += len(wanted)
            loading.load(reading, wanted)
            return
        if wanted:
            reading.events["lease_waits"] += pause == SHORTEST_POLL
            clock.sleep(pause)
            pause = min(pause * 1.5, LONGEST_POLL)


def _was_just_filled(reading: Reading, wanted: Wanted) -> bool:
    """Another flight may have landed between our look at memory and our boarding."""
    entry = reading.access.shelved(wanted.id)
    if entry is None or entry is wanted.previous:
        return False
    if not (reading.prove() and reading.is_usable(entry)):
        return False
    reading.answer(wanted, entry, "process")
    return True


def _fetch(reading: Reading, wanted: list[Wanted], owner: bytes, lease: float) -> list[Wanted]:
    """Answer from Redis, and take leases on the rest. Returns those that others are loading."""
    access, started = reading.access, clock.now()
    fetched = None
    if reading.follower.stamp.position:
        for each in wanted:
            each.redis_key = each.redis_key or access.redis_key(each.id)
        # A refresh is satisfied only by an entry that outlives the one in hand.
        left = [w.previous.expires - started for w in wanted if w.refreshing and w.previous]
        min_ttl = max(left) + 0.01 * reading.contract.ttl if left else 0
        fetched = reading.follower.fetch([w.redis_key for w in wanted], owner, lease, min_ttl)
    tick, found = fetched or (0, [])
    for each, (reply, _) in zip(wanted, found, strict=False):
        each.leased = reply == LEASED
    trusted = reading.prove()
    if not trusted:
        for each in wanted:
            each.unfit = "unproven"
    if not (trusted and tick):
        return []

    elsewhere = []
    for each, (reply, number) in zip(wanted, found, strict=True):
        if not isinstance(reply, bytes):
            if number and each.reason == "cold":
                each.reason = "invalidated"
            if not each.leased:
                elsewhere.append(each)
        elif unsealed := codec.unseal(each.redis_key, reply):
            names, raw, load_seconds = unsealed
            entry = reading.new_entry(
                each, raw, names, size=len(reply), tick=tick, proof=clock.NEVER
            )
            reading.set_expiry(
                entry, started + min(number / 1000, reading.contract.ttl), load_seconds
            )
            if reading.is_usable(entry):
                access.shelve(each.id, entry)
                reading.answer(each, entry, "redis")
        else:
            reading.events["undecodable"] += 1
    return elsewhere
