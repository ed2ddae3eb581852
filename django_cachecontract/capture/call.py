"""One ``execute()`` on its way to the driver, which can run as it is or with our additions."""

from __future__ import annotations

import operator
import re
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from django import db

from ..backends.connection_state import ConnectionState
from ..compat.connections import Interceptor, Replay, restore_cursor
from ..planning.changes import Change

_COMMENTS = re.compile(r"(?:\s|/\*(?!M?!)(?:(?!\*/).)*\*/)*", re.DOTALL)


class Call:
    #: What the driver returned.
    result: Any = None
    has_run = False
    #: What the statement may have changed, from just before it runs until that is recorded.
    #: If an exception comes in between, these stand in for what wasn't learned.
    unrecorded: Sequence[Change] = ()

    def __init__(
        self,
        state: ConnectionState,
        execute: Callable[..., Any],
        sql: Any,
        params: Any,
        many: bool,
        context: Any,
    ) -> None:
        self.state, self.sql, self.params = state, sql, params
        self._execute, self._many, self._context = execute, many, context

    def run(self, *, writes: bool = True) -> None:
        """Run it untouched."""
        self._send()
        if writes:
            self._finish_on_sqlite()

    def run_as(
        self,
        sql: str,
        params: Sequence[Any],
        read: Callable[[Any, Replay], Change | None],
        *,
        commits: bool = False,
    ) -> Change | bool | None:
        """Run ``sql`` in its place, and return what ``read`` makes of the driver's cursor.

        The swap happens below other people's wrappers, so they and the query log see the
        application's statement. If one of them changes it, then theirs runs untouched, and this
        returns False. ``commits`` is for SQL that has its own BEGIN and COMMIT.
        """
        wrapper, state = self._context["cursor"], self.state
        outcome: Change | bool | None = False

        def execute(sent: Any, *arguments: Any) -> Any:
            nonlocal outcome
            if not (around := self._around(sent, *arguments)):
                state.begin_own()
                return cursor.execute(sent, *arguments)
            before, after, leading = around
            replay = Replay(wrapper, (sent, *arguments))
            if commits:
                state.begin_own(send=False)
            result, self.has_run = cursor.execute(before + sql + after, [*leading, *params]), True
            # Statements before ours have results too. psycopg 2 keeps only the last.
            while ";" in before and hasattr(cursor, "pgresult") and cursor.nextset():
                pass
            outcome = read(cursor, replay)
            if commits:
                state.commit_own(send=False)
            # Drivers return their cursor, the number of rows, or nothing.
            return replay if hasattr(result, "fetchall") else result and replay.rowcount

        cursor = restore_cursor(wrapper)
        Interceptor(wrapper, execute)
        try:
            self._send()
        finally:
            self._stop_intercepting()
        if outcome is False:
            self._finish_on_sqlite()
        return outcome

    def abandon(self) -> None:
        """After an exception, leave the caller's cursor fit for its next statement."""
        self._stop_intercepting()
        if self.state.connection.vendor == "sqlite":  # Unread rows would block every commit.
            with suppress(db.Error), self.state.connection.wrap_database_errors:
                deque(restore_cursor(self._context["cursor"]), maxlen=0)

    def _stop_intercepting(self) -> None:
        if isinstance(self._context["cursor"].cursor, Interceptor):
            restore_cursor(self._context["cursor"])

    def _send(self) -> None:
        arguments = (self.sql, self.params, self._many, self._context)
        try:
            self.result, self.has_run = self._execute(*arguments), True
        except db.Error:
            if not self.has_run:  # The database refused it, so it changed nothing.
                self.unrecorded = ()
            raise

    def _around(self, sent: Any, params: Any = None) -> tuple[str, str, Sequence[Any]] | None:
        """The text and the parameters that wrappers have added, if that is all that they did.

        sqlcommenter adds comments, and django-pghistory puts whole statements first.
        """
        if sent is self.sql and params is self.params:
            return "", "", ()
        if not (isinstance(sent, str) and isinstance(params, list | tuple)):
            return None
        before, found, after = sent.rpartition(self.sql)
        added = len(params) - len(self.params)
        is_intact = found and added >= 0 and all(map(operator.is_, params[added:], self.params))
        last = before.rpartition(";")[2] if self.state.connection.vendor == "postgresql" else before
        if is_intact and _COMMENTS.fullmatch(last) and _COMMENTS.fullmatch(after.rstrip("; \n")):
            return before, after, params[:added]
        return None

    def _finish_on_sqlite(self) -> None:
        """SQLite finishes, and commits, a write only once its RETURNING rows have been read."""
        wrapper = self._context["cursor"]
        if self.state.connection.vendor == "sqlite" and wrapper.description:
            rows, width = wrapper.fetchall(), len(wrapper.description)
            self.result = Replay(wrapper)
            self.result.show(rows, width, len(rows))
