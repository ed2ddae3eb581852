"""Delivers to Redis whatever writers didn't, and publishes the watermark.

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
from .catalog import MAX_AGE, Catalog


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
        # The watermark is taken here, before the snapshot.
        start = ledger.begin_drain(exclusive=exclusive and restart is None, restart=restart)
        if start is None or catalog.prefix is None:
            return None
        page = log.read(state, catalog.prefix, start.report.cursor, start.outbox_ids)
        # Changes must be named for every watch that was listed in time for them.
        catalog.refresh(state, 0 if page.has_gap else MAX_AGE)
        if catalog.identity != ledger.identity or (page.changes and not catalog.is_current()):
            return Step(start, 0, finished=False, moved=False)
        if not page.too_old or restart is not None:
            break
        restart = start.report.cursor

    names = {EVERYTHING} if page.has_gap else log.dependency_keys_of(page.changes, catalog.watches)
    if not ledger.finish_drain(start, page, names):
        return Step(start, 0, finished=False, moved=True)
    tallies.project.events["drained"] += len(page.changes)
    moved = page.cursor != start.report.cursor
    return Step(start, len(page.changes), finished=page.complete, moved=moved)
