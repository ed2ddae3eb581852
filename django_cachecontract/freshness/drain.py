"""Delivers to Redis whatever writers didn't, and publishes the watermark.

A writer can die between its commit and its delivery, and Redis can lose a delivery. The *watermark*
bounds the harm. It is a time on Redis's clock, kept beside the ledger, and its invariant is:

    Every change that committed before the watermark has been delivered to this ledger.

One step of the drain keeps that true:

1. ``begin_drain`` notes Redis's time, the ledger's head, its cursor in the outbox, and the outbox
   ids that writers have delivered since that cursor.
2. The outbox is read from the cursor. A change's outbox row commits with it, and this read starts
   after the noted time. So it meets every earlier change that the cursor doesn't cover.
3. ``finish_drain`` atomically delivers those that writers didn't, and moves the cursor. If the read
   reached the outbox's end, the noted time becomes the watermark. It refuses if the cursor has
   moved or the noted head has gone, because the deliveries of step 1 may have gone with it.

A restore takes the ledger, the cursor and the watermark back together. If the cursor is lost, the
next drain starts a new ledger, and if the ledger is lost, so is every entry's position. A process
serves from cache only while the watermark is younger than the contract's ``max_stale``.

Celery runs this, and so does a reader that finds the watermark too old. It only reads the database,
so it can run inside a transaction that sees the latest commits.
"""

from __future__ import annotations

from typing import NamedTuple

from .. import tallies
from ..backends.connection_state import ConnectionState
from ..backends.redis.ledger import DrainStart, Ledger
from ..outbox import log
from ..planning.dependency_keys import EVERYTHING
from .catalog import Catalog
from .listing import MAX_AGE


class Step(NamedTuple):
    start: DrainStart
    delivered: int
    #: Whether everything committed before the start is now delivered.
    finished: bool
    moved: bool


def step(
    state: ConnectionState, catalog: Catalog, ledger: Ledger, *, exclusive: bool
) -> Step | None:
    """Deliver one page of the outbox. None if ``exclusive`` and somebody else is draining."""
    restart = None
    while True:
        start = ledger.begin_drain(exclusive=exclusive and restart is None, restart=restart)
        if start is None or catalog.prefix is None:
            return None
        page = log.read(state, catalog.prefix, start.report.cursor, start.outbox_ids)
        # A change must yield the dependency keys of every watch that was listed before it.
        catalog.refresh(state, 0 if page.has_gap else MAX_AGE)
        if catalog.identity != ledger.identity or (page.changes and not catalog.is_current()):
            return Step(start, 0, finished=False, moved=False)
        if not page.too_old or restart is not None:
            break
        restart = start.report.cursor

    keys = {EVERYTHING} if page.has_gap else log.dependency_keys_of(page.changes, catalog.watches)
    if not ledger.finish_drain(start, page, keys):
        return Step(start, 0, finished=False, moved=True)
    tallies.project.events["drained"] += len(page.changes)
    moved = page.cursor != start.report.cursor
    return Step(start, len(page.changes), finished=page.complete, moved=moved)
