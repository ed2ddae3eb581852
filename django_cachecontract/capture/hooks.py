"""Sees every statement and every commit on a connection, and sends each where it belongs."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from django import db

from .. import clock
from ..backends.connection_state import Beginning, ConnectionState, schema_switching
from ..compat.connections import Connection, Replay, intercept, test_case_block
from ..context import next_sequence
from ..freshness.database import Database, Sandbox, address_of, databases, forget
from . import delivery, recording, sessions
from .row_capture import Execute
from .statements import Opaque, Write, opaque, parse


def install(connection: Connection, **kwargs: object) -> None:
    """A receiver for ``connection_created``, which is sent again on each reconnection."""
    if connection.alias not in db.connections.settings:
        return  # Django's own maintenance connection.
    state = ConnectionState.of(connection)
    state.end()
    pooled = bool(getattr(connection, "pool", None))
    # A pooled connection keeps whatever schema its last user chose.
    state.namespace = {"path": None} if pooled and schema_switching else {}
    state.custom_isolation = False
    state.session_states.clear()
    if database := databases.get(connection.alias):
        if database.address != address_of(state):
            forget(connection.alias)
        elif not pooled:
            database.catalog.reconnected = True
    if state.supported and not any(type(w) is Hooks for w in connection.execute_wrappers):
        hooks = Hooks(state)
        # First in the list: execute_wrapper() pops the last one when its block ends.
        connection.execute_wrappers.insert(0, hooks)
        intercept(connection, "commit", hooks.commit)
        intercept(connection, "rollback", hooks.abandon)
        intercept(connection, "close", hooks.close)
        intercept(connection, "set_autocommit", hooks.set_autocommit)


class Hooks:
    def __init__(self, state: ConnectionState) -> None:
        self.state = state
        self.connection = state.connection
        self._changed_schema = False

    def __call__(
        self, execute: Callable[..., Any], sql: Any, params: Any, many: bool, context: Any
    ) -> Any:
        state = self.state
        if state.internal or (
            type(sql) is str
            and sql.startswith("SELECT ")
            and ";" not in sql
            and "set_config" not in sql.lower()
        ):
            if state.began is None and state.is_open and not sql.startswith("SHOW"):
                self._begin()
            return execute(sql, params, many, context)

        text = sql if isinstance(sql, str) else self._as_text(sql)
        statement = parse(text)
        if isinstance(statement, Write) and not (
            not many and text is sql and _fits(statement, params)
        ):
            statement = opaque(text)

        def run(sql: Any, params: Any) -> Any:
            result, cursor = execute(sql, params, many, context), context["cursor"]
            if self.connection.vendor != "sqlite" or cursor.description is None:
                return result
            if isinstance(statement, Opaque) and not statement.text:
                return result
            # SQLite finishes, and commits, a write only once its RETURNING rows have been read.
            return Replay(cursor, cursor.fetchall(), len(cursor.description))

        if state.began is None and state.is_open and getattr(statement, "reads", True):
            self._begin()
        try:
            if isinstance(statement, Opaque):
                return self._run_opaque(statement, run, sql, params)
            database, cursor = Database.of(state), context["cursor"]
            return recording.run_write(state, database, statement, run, sql, params, cursor)
        finally:
            self._settle()

    def _as_text(self, sql: Any) -> str:
        if isinstance(sql, bytes):
            return sql.decode(errors="replace")
        if hasattr(sql, "as_string"):  # Composed with psycopg.sql.
            return str(sql.as_string(self.connection.connection))
        return str(sql)

    def _begin(self) -> None:
        database = databases.get(self.connection.alias)
        stamp = database.follower.stamp if database else None
        self.state.began = Beginning(clock.now(), next_sequence(), stamp)

    def _run_opaque(self, statement: Opaque, run: Execute, sql: Any, params: Any) -> Any:
        state = self.state
        state.custom_isolation |= statement.sets_isolation
        self._changed_schema |= statement.changes_schema
        if any(kind == "commit" for kind, _ in statement.controls):
            self._before_commit()
        try:
            if statement.text:
                database = Database.of(state)
                result = recording.run_opaque(state, database, statement, run, sql, params)
            else:
                result = run(sql, params)
        except BaseException:
            if statement.controls:
                state.disown()
                self._ask_driver(default=state.by_hand)
            raise
        finally:
            if statement.changes_schema:
                self._forget_schema()
        sessions.follow_schema(state, statement, str(sql), params)
        if statement.controls:
            self._follow_controls(statement)
        else:
            self._follow_side_effects(str(sql))
        return result

    def _follow_side_effects(self, sql: str) -> None:
        state = self.state
        if change := state.dialect.session_state(sql):
            name, entered = change
            if entered:
                state.session_states.add(name)
            else:
                state.session_states.discard(name)
        if state.is_open and state.dialect.commits_by_itself(sql):
            state.by_hand = False
            state.disown()
            self._after_commit(keep_pending=state.is_open)

    def _follow_controls(self, statement: Opaque) -> None:
        """Keep up with transaction commands that come as SQL, as Django's savepoints do."""
        state = self.state
        if statement.text:  # Its writes are somewhere among the commands, so keep them all.
            self._ask_driver(default=statement.controls[-1][0] not in ("commit", "rollback"))
            if any(kind in ("commit", "rollback", "undo") for kind, _ in statement.controls):
                state.disown()
                self._after_commit(keep_pending=state.is_open)
            return
        for kind, name in statement.controls:
            if kind == "savepoint":
                state.savepoints.append((name, len(state.pending)))
            elif kind in ("undo", "release"):
                self._unwind(name, undo=kind == "undo")
            elif kind == "rollback":
                self._end()
            elif kind == "commit" or self.connection.vendor == "mysql":  # Its BEGIN commits.
                state.by_hand = False
                self._after_commit()
            chained = "CHAIN" in name and "NO" not in name
            self._ask_driver(default=state.by_hand or kind == "begin" or chained)

    def _ask_driver(self, *, default: bool) -> None:
        is_open = self.state.dialect.in_transaction(self.connection)
        self.state.by_hand = default if is_open is None else is_open

    def _unwind(self, name: str, *, undo: bool) -> None:
        state = self.state
        savepoints = state.savepoints
        index = next(
            (i for i in reversed(range(len(savepoints))) if savepoints[i][0] == name), None
        )
        if index is None:
            if undo:
                state.disown()
            return
        kept = savepoints[index][1]
        del savepoints[index + undo :]
        if undo:
            if self._changed_schema:
                self._forget_schema()
            if kept < len(state.pending):
                state.replace(state.pending[: max(kept, 0)])
            if kept < 0 and state.sandbox:
                state.sandbox[1].undo_settled()

    def _forget_schema(self) -> None:
        sandbox = self.state.sandbox
        for database in (databases.get(self.connection.alias), sandbox and sandbox[1]):
            if database:
                database.forget_schema()

    def _settle(self) -> None:
        """After a statement: if it wasn't inside a transaction, it has committed."""
        state = self.state
        if state.by_hand and state.dialect.in_transaction(self.connection) is False:
            state.by_hand = False  # On SQLite, some errors roll back.
            state.disown()
        if not state.is_open:
            self._after_commit()
        elif state.pending and (block := test_case_block(self.connection)):
            Sandbox.inside(block, state)

    def _before_commit(self) -> None:
        state = self.state
        if state.pending:
            if state.has_failed:
                self._end()
            else:
                delivery.before_commit(state, Database.of(state))

    def _after_commit(self, *, keep_pending: bool = False) -> None:
        state = self.state
        pending = list(state.pending)
        if not pending:
            if not keep_pending:
                self._end()
            return
        database = Database.of(state)
        try:
            delivery.after_commit(state, database)
        finally:
            if keep_pending:
                state.replace(pending)
            else:
                self._end()
        if database.has_chores:
            database.do_chores(state)

    def _end(self) -> None:
        self.state.end()
        if self._changed_schema:  # Other threads may have looked before it was committed or undone.
            self._changed_schema = False
            self._forget_schema()

    def commit(self, commit: Callable[[], None]) -> None:
        state = self.state
        if self.connection.in_atomic_block:
            return commit()  # Django refuses, and the transaction goes on.
        self._before_commit()
        try:
            commit()
        except db.IntegrityError:
            state.disown()  # SQLite leaves the transaction open, to be mended or undone.
            raise
        except BaseException:
            # It may have committed all the same. Invalidating for nothing is safe.
            if state.pending:
                state.disown()
                with suppress(db.Error):
                    delivery.deliver(state, Database.of(state), state.pending)
            raise
        had_changes, state.by_hand = bool(state.pending), False
        self._after_commit()
        if had_changes and state.dialect.in_transaction(self.connection) is not False:
            # Autocommit is still off, so whatever we ran just now has opened a transaction.
            with state.untracked(), suppress(db.Error):
                commit()
        return None

    def abandon(self, rollback: Callable[[], None]) -> None:
        refused = self.connection.in_atomic_block
        try:
            rollback()
        finally:
            if not refused:
                self._end()

    def close(self, close: Callable[[], None]) -> None:
        try:
            close()
        finally:
            if self.connection.connection is None or self.connection.closed_in_transaction:
                self._end()

    def set_autocommit(
        self, change: Callable[..., None], autocommit: bool, *args: Any, **kwargs: Any
    ) -> None:
        state = self.state
        change(autocommit, *args, **kwargs)
        if autocommit and not state.internal and not self.connection.in_atomic_block:
            if state.by_hand:
                self._ask_driver(default=False)
            if not state.by_hand:  # Some drivers commit here.
                self._after_commit()
            database = databases.get(self.connection.alias)
            if database and database.has_chores:
                database.do_chores(state)


def _fits(statement: Write, params: Any) -> bool:
    return isinstance(params, list | tuple) and len(params) == sum(statement.counts)
