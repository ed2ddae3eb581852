"""Runs a statement so that its outbox rows commit with it, or not at all."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from django import db

from ..backends.connection_state import ConnectionState
from ..compat.connections import is_observed
from ..freshness.database import Database
from ..outbox import log
from ..planning.changes import Change
from ..planning.tables import tables
from .routes import Route, is_watched, reached
from .row_capture import Capture, Execute
from .statements import Opaque, Write

#: After this many rows of a table, a transaction invalidates the table and records no more.
MAX_ROWS_PER_TRANSACTION = 5_000


def record(state: ConnectionState, database: Database, change: Change) -> None:
    """Add a change to the transaction, with an outbox row if anybody is known to care."""
    catalog = database.catalog
    if not change.columns and not change.names and change in state.table_wide:
        return
    outbox_id = None
    if catalog.prefix is not None and (change.names or is_watched(change, catalog.watches)):
        outbox_id = log.append(state, catalog.prefix, change)
    state.add(outbox_id, change, catalog.watches)


def run_write(
    state: ConnectionState,
    database: Database,
    statement: Write,
    execute: Execute,
    sql: str,
    params: Sequence[Any],
    cursor: Any,
) -> Any:
    route = Route.of(statement, database)
    if not (route.is_watched and _prepare(state, database, statement.target)):
        return _run_unwatched(state, database, route.changes, execute, sql, params)

    route, connection = Route.of(statement, database), state.connection
    over_budget = state.rows_recorded.get(statement.table, 0) > MAX_ROWS_PER_TRANSACTION
    if over_budget or not (target := route.target(state)):
        # Past the budget, one change stands for all that follow.
        whole = Change(statement.table, "BULK") if over_budget else route.whole
        with _atomic(state):
            result = execute(sql, params)
            for change in [whole, *route.cascades]:
                record(state, database, change)
        return result

    capture = Capture(state, target, execute, params, cursor)
    # Query logs and tracing should see the ORM's own statement.
    if (
        target.fits_one_statement
        and connection.vendor == "postgresql"
        and not is_observed(connection)
    ):
        if recorded := capture.run_as_one_statement(database.catalog.prefix or ""):
            state.add(*recorded, database.catalog.watches)
        return capture.result
    with _atomic(state):
        if captured := capture.run(sql):
            for change in [captured, *route.cascades]:
                record(state, database, change)
    return capture.result


def run_opaque(
    state: ConnectionState,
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
    changes = [Change(table, "SQL") for table in sorted(named | reached(named, spreads))]
    watched = any(is_watched(change, database.catalog.watches) for change in changes)
    if not (watched and _prepare(state, database, "cachecontract_log")):
        return _run_unwatched(state, database, changes, execute, sql, params)

    def record_all() -> None:
        if statement.changes_schema:  # It may have dropped or renamed the outbox itself.
            database.forget_schema()
            database.refresh(state)
        for change in changes:
            record(state, database, change)

    if statement.can_be_wrapped and not statement.changes_schema:
        with _atomic(state):
            # First, because SQLite holds back RETURNING rows and MySQL may commit by itself.
            record_all()
            return execute(sql, params)
    try:
        return execute(sql, params)
    finally:
        # It runs its own transactions, so even a failure may have committed something.
        if statement.controls:
            state.by_hand = bool(state.dialect.in_transaction(state.connection))
        if not state.has_failed:
            record_all()


def _prepare(state: ConnectionState, database: Database, table: str) -> bool:
    """Get ready to record a change. Returns whether there is an outbox."""
    catalog = database.catalog
    if state.session_states:
        name = min(state.session_states)
        raise db.NotSupportedError(
            f"A table that a cache contract reads can't be written under {name}, because the "
            "write must commit with its outbox row. Use atomic() and select_for_update()."
        )
    first_write = state.is_open and not state.rows_recorded
    if first_write and state.connection.vendor == "sqlite":
        # Reading before the transaction's first write would forfeit waiting for the write lock.
        with suppress(db.Error):
            state.execute(f"DELETE FROM {table} WHERE 0")
    if catalog.prefix is None or catalog.reconnected or not state.is_open:
        database.refresh(state)
    return catalog.prefix is not None


def _run_unwatched(
    state: ConnectionState,
    database: Database,
    changes: list[Change],
    execute: Execute,
    sql: Any,
    params: Any,
) -> Any:
    catalog = database.catalog
    watches = catalog.watches
    checked = not state.is_open and catalog.is_current()
    if changes and not checked and not state.is_open:
        # There is no commit to check at, so check now.
        with suppress(db.Error):
            database.refresh(state)
        if catalog.prefix is not None and any(is_watched(c, catalog.watches) for c in changes):
            for change in changes:  # Before as well as after, in case we don't live that long.
                log.append(state, catalog.prefix, change)
    result = execute(sql, params)
    if checked and catalog.is_current() and catalog.watches is watches and not state.is_open:
        return result
    for change in changes:  # To be checked at commit, against a recent copy of the list.
        if change not in state.table_wide:
            state.add(None, change, catalog.watches)
    return result


@contextmanager
def _atomic(state: ConnectionState) -> Iterator[None]:
    """A transaction of our own in autocommit, where the write would commit before its record."""
    if state.is_open:
        yield
        return
    state.execute(state.dialect.begin)
    state.by_hand = True
    try:
        yield
    except BaseException:
        state.end()
        with suppress(db.Error):
            state.execute("ROLLBACK")
        raise
    try:
        state.execute("COMMIT")
    except BaseException as error:
        if isinstance(error, db.IntegrityError):
            state.end()
        else:
            state.disown()
        with suppress(db.Error):
            state.execute("ROLLBACK")
        raise
    finally:
        state.by_hand = False
