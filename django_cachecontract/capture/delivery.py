"""What happens around a commit: a last check of the list of watches, then delivery."""

from __future__ import annotations

import logging
from collections.abc import Callable

from django import db

from .. import tallies
from ..backends.connection_state import ConnectionState
from ..backends.transaction import Pending
from ..compat.interrupts import is_interruption
from ..context import current_scope
from ..freshness.database import Database, databases
from ..outbox import log
from ..planning.changes import Change
from ..planning.dependency_keys import EVERYTHING
from .routes import is_watched

logger = logging.getLogger("django_cachecontract")

#: Each is called with a database's alias and the changes that this process has just delivered.
listeners: list[Callable[[str, list[Change]], None]] = []


def append(state: ConnectionState, database: Database, change: Change) -> int:
    return log.append(state, database.catalog.prefix or "", change)


def refresh_quietly(state: ConnectionState, database: Database) -> bool:
    """Read the list of watches, which a role may not be allowed to. Returns whether it could."""
    # On PostgreSQL, any error would fail the application's transaction.
    needs_savepoint = state.is_open and state.connection.vendor == "postgresql"
    if needs_savepoint:
        state.execute("SAVEPOINT cachecontract")
    try:
        database.refresh(state)
    except db.Error:
        logger.debug("The list of watches can't be read.", exc_info=True)
        if needs_savepoint:
            state.execute("ROLLBACK TO cachecontract; RELEASE cachecontract", None)
        return False
    if needs_savepoint:
        state.execute("RELEASE cachecontract")
    return True


def _knows_watches(state: ConnectionState, database: Database) -> bool:
    return database.catalog.is_current() or refresh_quietly(state, database)


def before_commit(state: ConnectionState, database: Database) -> None:
    """Record what has no outbox row yet, such as a write to a table that is now being watched."""
    catalog = database.catalog
    is_readable = _knows_watches(state, database) and catalog.is_readable
    # A snapshot that is older than the list can't show what was added, so assume the worst.
    _record_missing(
        state, database, state.pending, everything=is_readable and not catalog.is_current()
    )


def after_commit(state: ConnectionState, database: Database, *, can_query: bool = True) -> None:
    """Deliver what has committed. The write is done, so only an interruption is raised.

    Without ``can_query``, a change that has no outbox row is kept until it can be given one.
    """
    catalog, items = database.catalog, state.undelivered
    try:
        if can_query:
            try:
                # The statement or the commit may have taken a while.
                if not _knows_watches(state, database):
                    items[:] = map(Pending.in_doubt, items)  # So that the drain takes them again.
                _record_missing(state, database, items, everything=False)
            except db.Error:
                logger.warning("A committed change couldn't be recorded.", exc_info=True)
        items = [item.under(catalog.watches) for item in items]
        if watched := [item for item in items if item.dependency_keys]:
            deliver(state, database, watched)
            for listener in listeners:
                listener(database.alias, [item.change for item in watched])
        if can_query:  # Only a watched change that failed to get its outbox row is tried again.
            items = watched if catalog.prefix is not None else []
        state.undelivered = list({i.change: i for i in items if i.outbox_id is None}.values())
    except Exception as error:
        if is_interruption(error):
            raise
        logger.exception("A commit couldn't be delivered. The drain will deliver it.")
        state.undelivered = []
        database.follower.hear_undelivered({EVERYTHING})


def deliver(state: ConnectionState, database: Database, pending: list[Pending]) -> None:
    keys = set().union(*[item.dependency_keys for item in pending])
    if len(keys) > log.MAX_DEPENDENCY_KEYS:
        keys = log.dependency_keys_of((item.change for item in pending), database.catalog.watches)
    if scope := current_scope.get():
        scope.note_written(keys)
    delivered = database.follower.deliver(keys, [i.outbox_id for i in pending if i.outbox_id])
    for other in list(databases.values()):
        # Another alias of the same database has entries of its own to invalidate.
        if other is not database and other.identity == database.identity:
            other.follower.hear_undelivered(keys)
    events = tallies.project.events
    events["delivered" if delivered else "delivery_failed"] += 1
    for item in pending:
        change = item.change
        events[f"write:{change.table}:{change.verb}:{'rows' if change.columns else 'table'}"] += 1


def publish(state: ConnectionState, change: Change) -> None:
    """Send a change that no statement made, such as a purge, the way that any other goes."""
    database = Database.of(state)
    database.refresh(state)
    if database.catalog.prefix is None:
        return
    state.add(append(state, database, change), change, database.catalog.watches)
    if state.is_open:
        database.settle(state)
    else:
        state.committed()
        after_commit(state, database)


def _record_missing(
    state: ConnectionState, database: Database, items: list[Pending], *, everything: bool
) -> None:
    catalog = database.catalog
    for index, item in enumerate(items if catalog.prefix is not None else ()):
        if item.outbox_id is None and (everything or is_watched(item.change, catalog.watches)):
            items[index] = item._replace(outbox_id=append(state, database, item.change))
