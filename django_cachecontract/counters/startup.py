"""Has the counted columns watched, and has requests fold when no worker does."""

from __future__ import annotations

from collections.abc import Iterator

from .. import clock
from ..compat.connections import Connection
from ..conf import on_reset
from ..freshness.database import databases, open_database
from ..freshness.planned import add_watch_source
from ..planning.watches import Watch
from ..signals import idle
from . import folding
from .adding import watch_of
from .contract import counters

#: Seconds after which the request that has just ended starts no more batches.
REQUEST_TIME_LIMIT = 0.05
#: When each database is next looked at.
_due: dict[str, float] = {}
on_reset(_due.clear)


def ready() -> None:
    add_watch_source(_watches)
    idle.connect(fold_when_idle)


def _watches(connection: Connection) -> Iterator[Watch]:
    return map(watch_of, counters().values())


def fold_when_idle(**kwargs: object) -> None:
    for alias in list(databases) if counters() else ():
        if clock.now() < _due.get(alias, clock.NEVER):
            continue
        database, state = open_database(alias)
        if state.is_open or state.connection.connection is None or database.identity is None:
            continue
        bounds = (min(c.max_stale, c.max_loss or c.max_stale) for c in counters().values())
        _due[alias] = clock.now() + min(bounds) / 2
        folded = folding.fold(database, state, folding.When.REQUEST, REQUEST_TIME_LIMIT)
        if folded >= folding.REQUEST_BATCH:
            _due.pop(alias, None)
