"""Sees every statement on a connection, and sends each where it belongs.

A signal handler can raise at any line of ours. So all the work on a statement is inside one
``try``, whose handler undoes our own transaction and widens what it hadn't learned yet.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from django import db

from .. import clock
from ..backends.connection_state import ConnectionState
from ..backends.transaction import Beginning, Control
from ..compat.connections import Connection, follow_transactions, log_statements_as_sent
from ..compat.interrupts import is_interruption
from ..context import current_scope, next_sequence
from ..freshness.database import Database, address_of, databases, forget, forget_schema
from . import raw_sql, recording
from .call import Call
from .commits import Commits
from .opaque import Opaque
from .statements import Write, opaque, parse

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
        follow_transactions(connection, hooks.commits)
        log_statements_as_sent(connection)


class Hooks:
    def __init__(self, state: ConnectionState) -> None:
        self.state = state
        self.connection = state.connection
        self.commits = Commits(state)

    def __call__(
        self, execute: Callable[..., Any], sql: Any, params: Any, many: bool, context: Any
    ) -> Any:
        state = self.state
        if state.is_untracked() or _is_plain_select(sql):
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
        self.commits.changed_schema |= statement.changes_schema
        if any(kind == "commit" for kind, _ in statement.controls):
            self.commits.before_commit()
        if statement.text:
            recording.run_opaque(call, Database.of(state), statement)
        else:
            call.run(writes=False)
        return raw_sql.follow(self.commits, statement, text, call.params)

    def _settle(self) -> None:
        """After a statement: if it wasn't inside a transaction, it has committed."""
        state = self.state
        if state.control is Control.SQL and not state.has_failed:
            state.follow_driver(default=True)  # On SQLite, some errors roll back.
            if state.control is not Control.SQL:
                state.doubt()
        if not state.is_open:
            self.commits.ended(committed=True)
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
            may_have_committed = call.has_run and not call.unrecorded
            if self.connection.vendor == "mysql" and not isinstance(error, db.Error):
                may_have_committed = True  # The COMMIT may have travelled with the statement.
            state.doubt()
            state.abandon_own()
            if isinstance(error, db.IntegrityError) or not may_have_committed:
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
                    raw_sql.follow(self.commits, statement, text, call.params)
            elif statement.changes_schema:
                forget_schema(self.state)
            if (statement.switches_schema or statement.sets_role) and is_interruption(error):
                state.search_path.parts["path"] = None
        return self._settle()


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
