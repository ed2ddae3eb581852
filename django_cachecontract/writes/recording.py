"""Runs a statement so that its outbox rows commit with it, or not at all."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from django import db

from ..declarations.changes import Change, Watches
from ..declarations.tables import tables
from ..internals.connections import is_observed
from ..stores import outbox
from ..stores.database import Database
from ..stores.transactions import Transaction
from .images import Capture
from .statements import Opaque, Write

#: After this many rows of a table, a transaction invalidates the table and records no more.
MAX_ROWS_PER_TRANSACTION = 5_000

Execute = Callable[[str, Any], Any]


def is_watched(change: Change, watches: Watches) -> bool:
    return any(watch.affected_by(change.changed) for watch in watches.get(change.table, ()))


def record(transaction: Transaction, database: Database, change: Change) -> None:
    """Add a change to the transaction, with an outbox row if anybody is known to care."""
    catalog = database.catalog
    if not change.columns and not change.names and change in transaction.table_wide:
        return
    mark = None
    if catalog.prefix is not None and (change.names or is_watched(change, catalog.watches)):
        mark = outbox.append(transaction, catalog.prefix, change)
    transaction.add(mark, change, catalog.watches)


def run_write(
    transaction: Transaction,
    database: Database,
    statement: Write,
    execute: Execute,
    sql: str,
    params: Sequence[Any],
    cursor: Any,
) -> Any:
    changed = statement.assigned if statement.verb == "UPDATE" else None
    whole = Change(statement.table, statement.verb, changed=changed)
    cascaded = _reached([statement.table], "cascades") if statement.verb == "DELETE" else set()
    others = [Change(table, "CASCADE") for table in sorted(cascaded)]
    if not _prepare(transaction, database, [whole, *others], statement.target):
        return _run_unwatched(transaction, database, [whole, *others], execute, sql, params)

    results: list[Any] = []

    def run(text: str, values: Sequence[Any]) -> None:
        results.append(execute(text, values))

    capture = _capture(transaction, database, statement, whole, params, cursor, run, sql)
    prefix = database.catalog.prefix or ""
    if capture and not others and _fits_one_statement(capture):
        if recorded := capture.run_as_one_statement(prefix):
            transaction.add(*recorded, database.catalog.watches)
    else:
        with _atomic(transaction):
            if capture is None:
                run(sql, params)
            change = capture.run() if capture else _widest(transaction, whole)
            for each in [change, *others] if change else ():
                record(transaction, database, each)
    # Some drivers return their cursor, whose rows we may have taken.
    return cursor.cursor if hasattr(results[0], "fetchall") else results[0]


def run_opaque(
    transaction: Transaction,
    database: Database,
    statement: Opaque,
    execute: Execute,
    sql: Any,
    params: Any,
) -> Any:
    known = {*tables(), *database.catalog.watches}
    named = {table for table in known if statement.hides_tables or statement.names(table)}
    if "cachecontract_log" in named or statement.changes_schema:
        database.forget_schema()
    named = {table for table in named if not table.startswith("cachecontract_")}
    spreads = "referrers" if "cascade" in statement.text else "cascades"
    changes = [Change(table, "SQL") for table in sorted(named | _reached(named, spreads))]
    if not _prepare(transaction, database, changes, None):
        return _run_unwatched(transaction, database, changes, execute, sql, params)

    def record_all() -> None:
        if statement.changes_schema:  # It may have dropped or renamed the outbox itself.
            database.forget_schema()
            database.refresh(transaction)
        for change in changes:
            record(transaction, database, change)

    if statement.can_be_wrapped and not statement.changes_schema:
        with _atomic(transaction):
            # First, because SQLite holds back RETURNING rows and MySQL may commit by itself.
            record_all()
            return execute(sql, params)
    try:
        return execute(sql, params)
    finally:
        # It runs its own transactions, so even a failure may have committed something.
        if statement.controls:
            transaction.by_hand = bool(transaction.dialect.in_transaction(transaction.connection))
        if not transaction.has_failed:
            record_all()


def _prepare(
    transaction: Transaction, database: Database, changes: list[Change], target: str | None
) -> bool:
    """Whether any of the changes needs an outbox row, as far as this process knows."""
    catalog = database.catalog
    if not any(is_watched(change, catalog.watches) for change in changes):
        return False  # Checked again at commit, against a recent copy of the list.
    first_write = transaction.is_open and not transaction.rows_recorded
    if first_write and transaction.connection.vendor == "sqlite":
        # Reading before the transaction's first write would forfeit waiting for the write lock.
        with suppress(db.Error):
            transaction.execute(f"DELETE FROM {target or 'cachecontract_log'} WHERE 0")
    if catalog.prefix is None or catalog.reconnected or not transaction.is_open:
        database.refresh(transaction)
    return catalog.prefix is not None


def _run_unwatched(
    transaction: Transaction,
    database: Database,
    changes: list[Change],
    execute: Execute,
    sql: Any,
    params: Any,
) -> Any:
    catalog = database.catalog
    if changes and not transaction.is_open and not catalog.is_current():
        # There is no commit to check at, so check now.
        with suppress(db.Error):
            database.refresh(transaction)
        if catalog.prefix is not None and any(is_watched(c, catalog.watches) for c in changes):
            for change in changes:  # Before as well as after, in case we don't live that long.
                outbox.append(transaction, catalog.prefix, change)
    result = execute(sql, params)
    for change in changes:
        if change not in transaction.table_wide:
            transaction.add(None, change, catalog.watches)
    return result


def _widest(transaction: Transaction, whole: Change) -> Change:
    """Past the transaction's budget, one change stands for all that follow."""
    over = transaction.rows_recorded[whole.table] > MAX_ROWS_PER_TRANSACTION
    return Change(whole.table, "BULK") if over else whole


def _capture(
    transaction: Transaction,
    database: Database,
    statement: Write,
    whole: Change,
    params: Sequence[Any],
    cursor: Any,
    execute: Execute,
    sql: str,
) -> Capture | None:
    """None where the rows can't be known, or needn't be."""
    table = tables().get(statement.table)
    if not (table and table.managed) or _widest(transaction, whole) is not whole:
        return None
    watches = database.catalog.watches.get(table.name, frozenset())
    wanted = {c for watch in watches if watch.affected_by(whole.changed) for c in watch.columns}
    if not wanted:
        return None
    # Mid-migration, or beside another release, the table may lack a column that is watched.
    existing = _columns_of(transaction, database, statement)
    if not existing.keys() >= {*table.primary_key, *statement.assigned}:
        database.columns.pop(statement.target, None)
        return None
    watched = frozenset(wanted & existing.keys())
    columns = {name: existing[name] for name in [*table.primary_key, *sorted(watched)]}
    if not watched:
        return None
    return Capture(transaction, statement, table, columns, watched, params, cursor, execute, sql)


def _columns_of(transaction: Transaction, database: Database, statement: Write) -> dict[str, str]:
    known = database.columns
    if statement.target not in known:
        connection = transaction.connection
        with transaction, connection.cursor() as cursor:
            cursor.execute(f"SELECT * FROM {statement.target} WHERE 1 = 0", ())
            names = [column[0] for column in cursor.description if "%" not in column[0]]
        known[statement.target] = {name.lower(): connection.ops.quote_name(name) for name in names}
    return known[statement.target]


def _fits_one_statement(capture: Capture) -> bool:
    connection, statement = capture.transaction.connection, capture.statement
    return (
        connection.vendor == "postgresql"
        and capture.is_single_row
        and not (capture.moves_rows and statement.verb == "INSERT")
        and "*" not in statement.returning
        and statement.repeatable
        # Query logs and tracing should see the ORM's own statement.
        and not is_observed(connection)
    )


def _reached(start: Iterable[str], by: str) -> set[str]:
    found: set[str] = set()
    known, todo = tables(), list(start)
    while todo:
        table = known.get(todo.pop())
        new: set[str] = getattr(table, by) - found if table else set()
        found |= new
        todo += new
    return found


@contextmanager
def _atomic(transaction: Transaction) -> Iterator[None]:
    """A transaction of our own in autocommit, where the write would commit before its record."""
    if transaction.is_open:
        yield
        return
    transaction.execute(transaction.dialect.begin)
    transaction.by_hand = True
    try:
        yield
    except BaseException:
        transaction.end()
        with suppress(db.Error):
            transaction.execute("ROLLBACK")
        raise
    try:
        transaction.execute("COMMIT")
    except BaseException as error:
        if isinstance(error, db.IntegrityError):
            transaction.end()
        else:
            transaction.disown()
        with suppress(db.Error):
            transaction.execute("ROLLBACK")
        raise
    finally:
        transaction.by_hand = False
