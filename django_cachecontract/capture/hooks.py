"""Sees every statement and every commit on a connection, and sends each where it belongs.

A signal handler can raise at any line of ours. So each hook's whole body is inside one ``try``,
whose handler finishes or undoes the work with steps that are safe to repeat.
"""

from __future__ import annotations

import logging
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from django import db

from .. import clock
from ..backends.connection_state import ConnectionState
from ..backends.transaction import Beginning, Control
from ..compat.connections import Connection, intercept, log_statements_as_sent
from ..compat.interrupts import is_interruption
from ..context import current_scope, next_sequence
from ..freshness.database import Database, address_of, databases, forget, forget_schema
from . import delivery, recording, sessions
from .call import Call
from .statements import Opaque, Write, opaque, parse

logger = logging.getLogger("django_cachecontract")

#: In lower case. A match inside a string only makes the scope read the database.
_TAKES_A_LOCK = re.compile(
    r"\bfor\s+(?:update|share|no\s+key|key\s+share)\b|\block\s+in\s+share\b|(?:^|;)\s*lock\b"
    r"|_advisory_(?:xact_)?lock|\bget_lock\b"
)


def install(connection: Connection, **kwargs: object) -> None:
    """A receiver for ``connection_created``, which is sent again on each reconnection."""
    if connection.alias not in db.connections.settings:
        return  # Django's own maintenance connection.
    state = ConnectionState.of(connection)
    state.reconnected()
    if database := databases.get(connection.alias):
        if database.address != address_of(state):
            forget(connection.alias)
        elif not getattr(connection, "pool", None):
            database.catalog.reconnected = True
    if state.supported and not any(type(w) is Hooks for w in connection.execute_wrappers):
        hooks = Hooks(state)
        # First in the list: execute_wrapper() pops the last one when its block ends.
        connection.execute_wrappers.insert(0, hooks)
        intercept(connection, "commit", hooks.commit)
        intercept(connection, "rollback", hooks.rollback)
        intercept(connection, "close", hooks.close)
        intercept(connection, "set_autocommit", hooks.set_autocommit)
        log_statements_as_sent(connection)


class Hooks:
    def __init__(self, state: ConnectionState) -> None:
        self.state = state
        self.connection = state.connection
        #: Whether the open transaction has changed a table's definition.
        self._changed_schema = False

    # Statements.

    def __call__(
        self, execute: Callable[..., Any], sql: Any, params: Any, many: bool, context: Any
    ) -> Any:
        state = self.state
        if state.internal or _is_plain_select(sql):
            if state.began is None and state.is_open and not sql.startswith("SHOW"):
                self._note_beginning()
            return execute(sql, params, many, context)

        text = sql if isinstance(sql, str) else self._as_text(sql)
        statement = parse(text, self.connection.vendor)
        if isinstance(statement, Write) and (
            many or text is not sql or not _fit(statement, params)
        ):
            statement = opaque(text, self.connection.vendor)
        call = Call(state, execute, sql, params, many, context)
        # A generator of parameters, or a function that SQLite calls, can run statements too.
        is_nested = state.control is Control.OURS
        try:
            try:
                self._run(call, statement, text)
                self._settle()
            except db.Error as error:
                self._recover(call, statement, text, error, is_nested=is_nested)
                raise
        except db.Error:
            raise
        except BaseException as error:  # This one may have interrupted the other's recovery.
            self._recover(call, statement, text, error, is_nested=is_nested)
            raise
        return call.result

    def _as_text(self, sql: Any) -> str:
        if isinstance(sql, bytes):
            return sql.decode(errors="replace")
        if hasattr(sql, "as_string"):  # Composed with psycopg.sql.
            return str(sql.as_string(self.connection.connection))
        return str(sql)

    def _note_beginning(self) -> None:
        database = databases.get(self.connection.alias)
        stamp = database.follower.stamp if database else None
        self.state.started(Beginning(clock.now(), next_sequence(), stamp))

    def _run(self, call: Call, statement: Write | Opaque, text: str) -> None:
        state = self.state
        if state.began is None and state.is_open and getattr(statement, "reads", True):
            self._note_beginning()
        if isinstance(statement, Write):
            return recording.run_write(call, Database.of(state), statement)
        _note_locks(text.lower())
        if statement.sets_isolation:
            state.isolation_was_set()
        self._changed_schema |= statement.changes_schema
        if any(kind == "commit" for kind, _ in statement.controls):
            self._before_commit()
        if statement.text:
            recording.run_opaque(call, Database.of(state), statement)
        else:
            call.run(writes=False)
        return self._follow(statement, text, call.params)

    def _follow(self, statement: Opaque, text: str, params: Any) -> None:
        """Keep up with what raw SQL did to the session and the transaction."""
        state = self.state
        if statement.changes_schema:
            forget_schema(self.state)
        if statement.controls and statement.text:
            self._follow_script(statement)
        elif statement.controls:
            for kind, name in statement.controls:
                self._follow_control(kind, name)
        elif change := state.dialect.session_state(text):
            name, entered = change
            has_changed = state.session_changed(name, entered=entered)
            # Leaving either state commits, and so does taking table locks.
            if name == "LOCK TABLES" if entered else has_changed:
                self._ended(committed=True)
        elif state.is_open and state.dialect.commits_by_itself(text):
            self._ended(committed=True)
        sessions.follow_schema(state, statement, text, params)

    def _follow_script(self, statement: Opaque) -> None:
        """Its writes are somewhere among its commands, so any of them may have committed."""
        state, kinds = self.state, [kind for kind, _ in statement.controls]
        state.follow_driver(default=kinds[-1] not in ("commit", "rollback"))
        if not {"begin", "savepoint", "release"}.issuperset(kinds):
            state.doubt()
            if state.is_open and state.pending:
                state.committed(and_goes_on=True)
                delivery.after_commit(state, Database.of(state), can_query=False)

    def _follow_control(self, kind: str, name: str) -> None:
        """A transaction command that came as SQL, as Django's savepoints do."""
        state, was_raw = self.state, self.state.control is Control.SQL
        if kind == "savepoint":
            state.savepoint_made(name)
        elif kind in ("undo", "release"):
            state.savepoint_left(name, undo=kind == "undo")
            if kind == "undo" and self._changed_schema:
                forget_schema(self.state)
        elif kind != "begin" or self.connection.vendor == "mysql":
            goes_on = kind == "begin" or ("CHAIN" in name and "NO" not in name)
            if kind == "begin":  # MySQL's commits, and unlocks the tables.
                state.session_changed("LOCK TABLES", entered=False)
            self._ended(committed=kind != "rollback", can_query=not goes_on)
            return state.follow_driver(default=goes_on)
        if state.control is not Control.OURS:
            state.follow_driver(default=was_raw or kind == "begin")
        return None

    def _settle(self) -> None:
        """After a statement: if it wasn't inside a transaction, it has committed."""
        state = self.state
        if state.control is Control.SQL and not state.has_failed:
            state.follow_driver(default=True)  # On SQLite, some errors roll back.
            if state.control is not Control.SQL:
                state.doubt()
        if not state.is_open:
            self._ended(committed=True)
        elif state.pending:
            Database.of(state).settle(state)

    def _recover(
        self,
        call: Call,
        statement: Write | Opaque,
        text: str,
        error: BaseException,
        *,
        is_nested: bool,
    ) -> None:
        """The statement or our work around it raised, and it may or may not have taken effect."""
        state = self.state
        call.abandon()
        if state.control is Control.OURS and not is_nested:
            is_committing = call.has_run and not call.unrecorded
            is_undone = isinstance(error, db.IntegrityError) or (
                isinstance(error, db.Error) and not is_committing
            )
            state.doubt()
            state.abandon_own()
            if is_undone:
                return state.rolled_back()
        if call.unrecorded:
            watches = Database.of(state).catalog.watches
            for change in call.unrecorded:
                state.add(None, change, watches)
        if isinstance(statement, Opaque):
            if statement.controls:
                state.doubt()
                state.follow_driver(default=state.control is Control.SQL)
            if call.has_run:
                with suppress(db.Error):
                    self._follow(statement, text, call.params)
            elif statement.changes_schema:
                forget_schema(self.state)
            if (statement.switches_schema or statement.sets_role) and is_interruption(error):
                state.search_path.parts["path"] = None
        return self._settle()

    # The ends of transactions.

    def _before_commit(self) -> None:
        state = self.state
        if state.pending and not state.has_locked_tables:
            if state.has_failed:
                state.rolled_back()
            else:
                delivery.before_commit(state, Database.of(state))

    def _ended(self, *, committed: bool, can_query: bool = True) -> None:
        """The connection has nothing uncommitted now."""
        state = self.state
        if committed or state.has_locked_tables:  # Under that lock, each write may have committed.
            if not committed:
                state.doubt()
            state.committed()
        else:
            state.rolled_back()
        if self._changed_schema:  # Other threads may have looked before it was committed or undone.
            forget_schema(self.state)
            self._changed_schema = False
        if state.undelivered:
            database = Database.of(state)
            can_query &= not state.has_locked_tables
            delivery.after_commit(state, database, can_query=can_query)
            if can_query:
                self._end_own_queries()
                self._do_chores(database)

    def _end_own_queries(self) -> None:
        """If autocommit is still off, whatever we ran after the commit opened a transaction."""
        state = self.state
        if not (state.is_open and self.connection.connection):
            return
        if state.began or state.dialect.in_transaction(self.connection):
            with suppress(self.connection.Database.Error):
                self.connection.connection.commit()
            state.rolled_back()

    def _do_chores(self, database: Database | None) -> None:
        try:
            if database and database.has_chores:
                database.do_chores(self.state)
        except Exception as error:
            if is_interruption(error):
                raise
            logger.exception("Upkeep failed.")

    def commit(self, commit: Callable[[], None]) -> None:
        try:
            self._commit(commit)
        except db.Error:
            raise
        except BaseException:
            # An atomic() block would neither commit nor roll back, and so would never end.
            self.state.doubt()
            try:
                self._commit(commit)
                self._end_own_queries()
            except db.Error:
                self.connection.close()
            raise

    def _commit(self, commit: Callable[[], None]) -> None:
        state = self.state
        if self.connection.in_atomic_block:
            return commit()  # Django refuses, and the transaction goes on.
        self._before_commit()
        try:
            commit()
        except db.Error as error:
            state.doubt()
            # It may have committed all the same, or, on SQLite, may still be open.
            if state.pending and not isinstance(error, db.IntegrityError):
                state.committed(and_goes_on=True)
                delivery.after_commit(state, Database.of(state), can_query=False)
            raise
        return self._ended(committed=True)

    def rollback(self, rollback: Callable[[], None]) -> None:
        try:
            self._rollback(rollback)
        except db.Error:
            raise
        except BaseException:
            with suppress(db.Error):
                self._rollback(rollback)
                self._end_own_queries()
            raise

    def _rollback(self, rollback: Callable[[], None]) -> None:
        try:
            rollback()
        except db.Error:
            if not self.connection.in_atomic_block:  # There Django refuses, and it goes on.
                self.state.rolled_back()
            raise
        self._ended(committed=False)

    def close(self, close: Callable[[], None]) -> None:
        state = self.state
        try:
            if state.has_locked_tables and self.connection.connection:
                # Closing would do both of these, but leave us no way to record the writes.
                with suppress(db.Error):
                    state.execute("ROLLBACK")
                    state.execute("UNLOCK TABLES")
                    state.session_changed("LOCK TABLES", entered=False)
                    state.doubt()
                    self._ended(committed=True)
        finally:
            close()
            if self.connection.connection is None or self.connection.closed_in_transaction:
                state.rolled_back()
                if self._changed_schema:
                    forget_schema(self.state)
                    self._changed_schema = False

    def set_autocommit(
        self, change: Callable[..., None], autocommit: bool, *args: Any, **kwargs: Any
    ) -> None:
        try:
            if not autocommit:
                return self._turn_autocommit_off(partial(change, autocommit, *args, **kwargs))
            change(autocommit, *args, **kwargs)
            return self._autocommit_is_on()
        except BaseException as error:
            # Django's flag changes last. An atomic() block that left it off would never end.
            if autocommit and not isinstance(error, db.Error):
                if not self.connection.autocommit:
                    change(autocommit, *args, **kwargs)
                self._autocommit_is_on()
            raise

    def _turn_autocommit_off(self, change: Callable[[], None]) -> None:
        was_open = self.state.is_open
        try:
            return change()
        except BaseException:
            # On SQLite this sends BEGIN through our hook, and no atomic() block would end that.
            if self.state.is_open and self.connection.autocommit and not was_open:
                self.state.abandon_own()
            raise

    def _autocommit_is_on(self) -> None:
        state = self.state
        if state.internal or self.connection.in_atomic_block:
            return
        state.session_changed("SET autocommit = 0", entered=False)
        if state.control is Control.SQL:
            state.follow_driver(default=False)
        if not state.is_open:  # Some drivers commit here.
            self._ended(committed=True)
            self._do_chores(databases.get(self.connection.alias))


def _is_plain_select(sql: Any) -> bool:
    """Whether it can change nothing that we must follow, so that it needn't be parsed."""
    if type(sql) is not str or not sql.startswith("SELECT ") or ";" in sql:
        return False
    lower = sql.lower()
    _note_locks(lower)
    return "set_config" not in lower


def _note_locks(sql: str) -> None:
    """Code that has taken a lock relies on reading the present, so its queries aren't cached."""
    scope = current_scope.get()
    may_lock = scope and ("lock" in sql or ("for" in sql and ("update" in sql or "share" in sql)))
    if may_lock and _TAKES_A_LOCK.search(sql):
        while scope:
            scope.has_locked, scope = True, scope.parent


def _fit(statement: Write, params: Any) -> bool:
    return isinstance(params, list | tuple) and len(params) == sum(statement.counts)
