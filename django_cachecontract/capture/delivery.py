"""What happens around a commit: a last check of the list of watches, then delivery."""

from __future__ import annotations

import logging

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
from ..signals import changes_committed
from .routes import is_watched

logger = logging.getLogger("django_cachecontract")


def append(state: ConnectionState, database: Database, change: Change) -> int:
    """Write an outbox row, and return its id."""
    prefix = database.catalog.prefix or ""
    if state.connection.vendor != "sqlite":
        return log.append(state, prefix, change)
    # The application may ask for last_insert_rowid(), so our row takes the rowid that it gives.
    outbox_id = log.new_outbox_id()
    state.execute(
        "UPDATE cachecontract_outbox SET rowid = random() WHERE rowid = last_insert_rowid()"
    )
    state.execute(
        f"{log.insert_sql(prefix).removesuffix(')')}, rowid) VALUES (%s, %s, last_insert_rowid())",
        [outbox_id, change.encode()],
    )
    return outbox_id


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


def before_commit(state: ConnectionState, database: Database) -> None:
    """Record what has no outbox row yet, such as a write to a table that is now being watched."""
    catalog = database.catalog
    is_readable = (catalog.is_current() or refresh_quietly(state, database)) and catalog.is_readable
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
                if not (catalog.is_current() or refresh_quietly(state, database)):
                    items[:] = map(Pending.in_doubt, items)  # So that the drain takes them again.
                _record_missing(state, database, items, everything=False)
            except db.Error:
                logger.warning("A committed change couldn't be recorded.", exc_info=True)
        items = [item.under(catalog.watches) for item in items]
        if watched := [item for item in items if item.dependency_keys]:
            deliver(state, database, watched)
            changes = [item.change for item in watched]
            changes_committed.send_robust(Database, using=database.alias, changes=changes)
        owed = () if can_query and catalog.prefix is None else watched if can_query else items
        state.undelivered = list({i.change: i for i in owed if i.outbox_id is None}.values())
    except Exception as error:
        if is_interruption(error):
            raise
        logger.exception("A commit couldn't be delivered. The drain will deliver it.")
        state.undelivered = []
        database.follower.hear({EVERYTHING})
        database.follower.leave()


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
            other.follower.hear(keys)
            other.follower.leave()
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
