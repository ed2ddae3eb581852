"""What happens around a commit: a last check of the watch list, then delivery."""

from __future__ import annotations

import logging

from django import db

from .. import tallies
from ..backends.connection_state import ConnectionState, Pending
from ..context import current_scope
from ..freshness.database import Database, databases
from ..outbox import log
from ..planning.changes import Change
from ..signals import changes_committed
from .routes import is_watched

logger = logging.getLogger("django_cachecontract")


def before_commit(state: ConnectionState, database: Database) -> None:
    """Record the writes to tables that another release has begun to watch."""
    catalog = database.catalog
    if not catalog.is_current():
        database.refresh(state)
    # A snapshot that is older than the list can't show what was added, so assume the worst.
    _record_missed(state, database, assume_watched=not catalog.is_current())


def after_commit(state: ConnectionState, database: Database) -> None:
    catalog, list_is_recent = database.catalog, True
    state.began = None
    try:
        if not catalog.is_current():  # The statement or the commit took a while.
            database.refresh(state)
        _record_missed(state, database, assume_watched=False)
    except db.Error:
        list_is_recent = False
        logger.debug("The watch list can't be read.", exc_info=True)
    finally:
        state.use_watches(catalog.watches)
        if list_is_recent is False:
            state.disown()  # So that the drain names these changes again.
        pending = [item for item in state.pending if item.dependency_keys]
        if pending:
            deliver(state, database, pending)
        state.replace([])
    if pending:
        changes = [item.change for item in pending]
        changes_committed.send_robust(Database, using=database.alias, changes=changes)


def deliver(state: ConnectionState, database: Database, pending: list[Pending]) -> None:
    names = state.dependency_keys
    if len(names) > log.MAX_DEPENDENCY_KEYS:
        names = log.dependency_keys_of((item.change for item in pending), database.catalog.watches)
    if scope := current_scope.get():
        scope.note_written(names)
    delivered = database.follower.deliver(
        names, [item.outbox_id for item in pending if item.outbox_id]
    )
    for other in list(databases.values()):
        if other is not database and other.identity == database.identity:  # Another route to it.
            other.follower.hear(names)
            other.follower.leave()
    events = tallies.project.events
    events["delivered" if delivered else "delivery_failed"] += 1
    for _, change, _ in pending:
        events[f"write:{change.table}:{change.verb}:{'rows' if change.columns else 'table'}"] += 1


def publish(state: ConnectionState, change: Change) -> None:
    """Send a change that no statement made, such as a purge, the way that any other goes."""
    database = Database.of(state)
    database.refresh(state)
    if database.catalog.prefix is None:
        return
    outbox_id = log.append(state, database.catalog.prefix, change)
    state.add(outbox_id, change, database.catalog.watches)
    if database.is_sandbox:
        Database.of(state)
    elif not state.is_open:
        after_commit(state, database)


def _record_missed(state: ConnectionState, database: Database, *, assume_watched: bool) -> None:
    catalog = database.catalog
    if catalog.prefix is None:
        return
    for index, (outbox_id, change, names) in enumerate(state.pending):
        if outbox_id is None and (assume_watched or is_watched(change, catalog.watches)):
            outbox_id = log.append(state, catalog.prefix, change)
            state.pending[index] = Pending(outbox_id, change, names)
