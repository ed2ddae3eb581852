"""What happens around a commit: a last check of the watch list, then delivery."""

from __future__ import annotations

import logging

from django import db

from ..context import current_scope
from ..declarations.changes import Change
from ..signals import changes_committed
from ..stores import counters, outbox
from ..stores.database import Database, databases
from ..stores.transactions import Pending, Transaction
from .routes import is_watched

logger = logging.getLogger("django_cachecontract")


def before_commit(transaction: Transaction, database: Database) -> None:
    """Record the writes to tables that another release has begun to watch."""
    catalog = database.catalog
    if not catalog.is_current():
        database.refresh(transaction)
    # A snapshot that is older than the list can't show what was added, so assume the worst.
    _record_missed(transaction, database, assume_watched=not catalog.is_current())


def after_commit(transaction: Transaction, database: Database) -> None:
    catalog, list_is_recent = database.catalog, True
    transaction.began = None
    try:
        if not catalog.is_current():  # The statement or the commit took a while.
            database.refresh(transaction)
        _record_missed(transaction, database, assume_watched=False)
    except db.Error:
        list_is_recent = False
        logger.debug("The watch list can't be read.", exc_info=True)
    finally:
        transaction.use_watches(catalog.watches)
        if list_is_recent is False:
            transaction.disown()  # So that the drain names these changes again.
        pending = [item for item in transaction.pending if item.names]
        if pending:
            deliver(transaction, database, pending)
        transaction.replace([])
    if pending:
        changes = [item.change for item in pending]
        changes_committed.send_robust(Database, using=database.alias, changes=changes)


def deliver(transaction: Transaction, database: Database, pending: list[Pending]) -> None:
    names = transaction.names
    if len(names) > outbox.MAX_NAMES:
        names = outbox.names_of((item.change for item in pending), database.catalog.watches)
    if scope := current_scope.get():
        scope.note_written(names)
    delivered = database.follower.deliver(names, [item.mark for item in pending if item.mark])
    for other in list(databases.values()):
        if other is not database and other.identity == database.identity:  # Another route to it.
            other.follower.hear(names)
            other.follower.leave()
    events = counters.project.events
    events["delivered" if delivered else "delivery_failed"] += 1
    for _, change, _ in pending:
        events[f"write:{change.table}:{change.verb}:{'rows' if change.columns else 'table'}"] += 1


def publish(transaction: Transaction, change: Change) -> None:
    """Send a change that no statement made, such as a purge, the way that any other goes."""
    database = Database.of(transaction)
    database.refresh(transaction)
    if database.catalog.prefix is None:
        return
    mark = outbox.append(transaction, database.catalog.prefix, change)
    transaction.add(mark, change, database.catalog.watches)
    if database.is_sandbox:
        Database.of(transaction)
    elif not transaction.is_open:
        after_commit(transaction, database)


def _record_missed(transaction: Transaction, database: Database, *, assume_watched: bool) -> None:
    catalog = database.catalog
    if catalog.prefix is None:
        return
    for index, (mark, change, names) in enumerate(transaction.pending):
        if mark is None and (assume_watched or is_watched(change, catalog.watches)):
            mark = outbox.append(transaction, catalog.prefix, change)
            transaction.pending[index] = Pending(mark, change, names)
