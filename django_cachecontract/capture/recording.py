"""Runs a statement so that its outbox rows commit with it, or not at all."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from django import db
from msgspec.structs import replace

from ..backends.connection_state import ConnectionState
from ..context import query_block
from ..freshness.database import Database
from ..outbox import log
from ..planning.changes import Change
from ..planning.tables import tables
from .call import Call
from .delivery import append, refresh_quietly
from .opaque import Opaque
from .routes import Route, is_watched, reached
from .row_capture import base
from .statements import Write

#: After this many rows of a table, a transaction reports only the tenants that it writes to.
MAX_ROWS_PER_TRANSACTION = 5_000


def run_write(call: Call, database: Database, statement: Write) -> None:
    state, catalog = call.state, database.catalog
    database.plans.prepare_write(state, statement.table)
    is_in_view = statement.table in catalog.watches or statement.verb == "DELETE"
    can_record = _prepare(state, database, statement.target if is_in_view else None)
    watches, facts = catalog.watches, None
    # On PostgreSQL, any table may be a partition of a watched one.
    if can_record and (
        statement.table in watches or (watches and state.connection.vendor == "postgresql")
    ):
        facts = database.table(state, statement.target)
    route = Route.of(statement, watches, facts, state)
    if not (route.is_watched and can_record):
        return _run_unrecorded(call, database, route.changes)
    if not (capture := route.capture):
        return _run_untouched(call, database, route.changes)

    was_open = state.is_open
    try:
        _run_captured(call, database, route, capture)
    except db.Error as error:
        if call.has_run or not capture.is_our_fault(error.__cause__):
            raise
        # The table has probably changed in the last moments, in another process.
        catalog.tables.expire()
        if not was_open:
            state.abandon_own()
            state.rolled_back()
        elif state.has_failed:
            raise
        _run_untouched(call, database, route.changes)
        route.capture = None


def _run_captured(call: Call, database: Database, route: Route, capture: base.RowCapture) -> None:
    state, catalog = call.state, database.catalog
    is_bulk = state.changes.rows_listed.get(route.whole.table, 0) > MAX_ROWS_PER_TRANSACTION
    records_itself = (
        capture.records_in_transaction if state.is_open else capture.records_in_autocommit
    )
    outbox = None
    if records_itself and not (is_bulk or route.others):
        outbox = base.OutboxRow(log.insert_sql(catalog.prefix or ""), log.new_outbox_id())
    else:
        state.begin_own()
    call.unrecorded = route.changes
    change = capture.run(call, outbox)
    if outbox and isinstance(change, Change):
        state.add(outbox.id, change, catalog.watches)
    elif change is not None:
        change = change if isinstance(change, Change) else route.whole
        _record(state, database, _in_bulk(state, database, change) if is_bulk else change)
        for other in route.others:
            _record(state, database, other)
    call.unrecorded = ()
    state.commit_own()
    _tell_queries([change or route.whole, *route.others])


def _in_bulk(state: ConnectionState, database: Database, change: Change) -> Change:
    """One such change for each tenant stands for all that the transaction goes on to write."""
    has_room = len(state.changes.widened) <= base.MAX_TENANTS
    change = change.by_tenant(database.catalog.watches) if has_room else change.only(())
    return replace(change, verb="BULK", changed=None)


def run_opaque(call: Call, database: Database, statement: Opaque) -> None:
    state, watches = call.state, database.catalog.watches
    changes = [Change(table, "SQL") for table in sorted(_tables_of(statement, state, database))]
    if statement.names("cachecontract_log"):
        database.forget_schema()
    # Otherwise it runs its own transactions, or may drop the outbox. It is recorded afterwards.
    if statement.can_be_wrapped and not statement.changes_schema:
        is_in_view = any(is_watched(change, watches) for change in changes)
        if _prepare(state, database, "cachecontract_log" if is_in_view else None) and any(
            is_watched(change, database.catalog.watches) for change in changes
        ):
            return _run_untouched(call, database, changes)
        return _run_unrecorded(call, database, changes)
    for change in changes:  # First, since even a failure may have committed something.
        state.add(None, change, watches)
    _tell_queries(changes)
    return call.run()


def _tables_of(statement: Opaque, state: ConnectionState, database: Database) -> set[str]:
    watches = database.catalog.watches
    named = {t for t in {*tables(), *watches} if statement.hides_tables or statement.names(t)}
    # Asking after each of a migration's ALTERs would be slow, and those name a parent themselves.
    if (
        state.connection.vendor == "postgresql"
        and watches
        and not (statement.text.startswith("alter ") and ";" not in statement.text.rstrip("; \n"))
        and not (state.has_failed or statement.sets_isolation)
    ):
        for table, facts in database.tables(state, watches).items():
            if any(map(statement.names, facts.children | facts.parents)):
                named.add(table)
    named = {table for table in named if not table.startswith("cachecontract_")}
    return named | reached(named, "referrers" if "cascade" in statement.text else "cascades")


def _prepare(state: ConnectionState, database: Database, table: str | None) -> bool:
    """Get ready to write. ``table`` is given if the write may well be watched.

    Returns whether there is an outbox to record it in.
    """
    catalog = database.catalog
    if not state.is_open:  # There will be no commit to check the list of watches at.
        if not catalog.is_current() or catalog.reconnected:
            refresh_quietly(state, database)
    elif state.has_locked_tables:
        return False
    elif table:
        if state.connection.vendor == "sqlite" and not state.pending:
            # Reading before the transaction's first write would forfeit waiting for the write lock.
            with suppress(db.Error):
                state.execute(f"DELETE FROM {table} WHERE 0")
        if catalog.prefix is None or catalog.reconnected:
            refresh_quietly(state, database)
    return catalog.prefix is not None


def _run_untouched(call: Call, database: Database, changes: Sequence[Change]) -> None:
    state = call.state
    state.begin_own()
    # First, so that nothing can come between the write and its record.
    for change in changes:
        _record(state, database, change)
    call.run()
    state.commit_own()
    _tell_queries(changes)


def _run_unrecorded(call: Call, database: Database, changes: Sequence[Change]) -> None:
    """For a write that nobody is known to watch, or that can't be recorded yet."""
    state, catalog = call.state, database.catalog
    watches, call.unrecorded = catalog.watches, changes
    call.run()
    if state.is_open or not (catalog.is_current() and catalog.watches is watches):
        for change in changes:  # They are checked at commit, against a recent list of watches.
            if state.changes.news_in(change):
                state.add(None, change, catalog.watches)
    call.unrecorded = ()
    _tell_queries(changes)


def _record(state: ConnectionState, database: Database, change: Change) -> None:
    """Add a change to the transaction, with an outbox row if anybody is known to care."""
    catalog, news = database.catalog, state.changes.news_in(change)
    if news is not None:
        is_wanted = catalog.prefix is not None and is_watched(news, catalog.watches)
        state.add(append(state, database, news) if is_wanted else None, news, catalog.watches)


def _tell_queries(changes: Sequence[Change]) -> None:
    if block := query_block.get():
        for change in changes:
            block.note_write(change)
