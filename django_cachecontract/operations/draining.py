"""Finishes what writers left in every database: deliveries, and counters' adds."""

from __future__ import annotations

from math import inf

from ..backends.connection_state import ConnectionState
from ..counters import folding
from ..freshness.consumer import on_each_outbox, take_turns
from ..freshness.database import Database, aliases, open_database


def drain(time_limit: float = inf) -> int:
    """Drain each database's outbox. Returns how many changes were delivered."""

    def drain_one(alias: str) -> int:
        database, state = open_database(alias)
        return 0 if state.is_open else database.drain(state, time_limit)

    return take_turns(aliases(), drain_one)


def fold(when: folding.When, time_limit: float = inf) -> int:
    """Fold each database's counters. Returns how many steps."""

    def fold_one(database: Database, state: ConnectionState) -> int:
        return folding.fold(database, state, when, time_limit)

    return on_each_outbox(fold_one)
