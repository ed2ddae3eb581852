"""Hooks on one database connection. No Django class is patched."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.base.operations import BaseDatabaseOperations
from django.utils.encoding import force_str

Connection = BaseDatabaseWrapper


def _intercept(owner: object, method: str, around: Callable[..., Any]) -> None:
    """Call ``around(original, *args)`` in the method's place."""
    setattr(owner, method, partial(around, getattr(owner, method)))


def follow_transactions(connection: Connection, observer: object) -> None:
    """Send the calls that can end a transaction through the observer's methods of the same name.

    ``on_commit`` can't do this job: an earlier hook may read the cache or raise, and it refuses
    transactions that are managed by hand.
    """
    for method in ("commit", "rollback", "close", "set_autocommit"):
        _intercept(connection, method, getattr(observer, method))


def follow_cursors(connection: Connection, around: Callable[..., Any]) -> None:
    _intercept(connection, "create_cursor", around)


def is_held(lock: Any) -> Callable[[], bool]:
    """A function that says whether the calling thread holds this ``RLock``."""
    return lock._is_owned  # type: ignore[no-any-return]


class _QueryLog(deque[Any]):
    is_paused: Callable[[], bool] = bool

    def append(self, query: Any) -> None:
        if not self.is_paused():
            super().append(query)


def filter_query_log(connection: Connection, is_paused: Callable[[], bool]) -> None:
    """Keep some statements out of ``connection.queries``."""
    connection.queries_log = log = _QueryLog(connection.queries_log, connection.queries_log.maxlen)
    log.is_paused = is_paused


def log_statements_as_sent(connection: Connection) -> None:
    """Where Django asks the driver what it ran, answer with the statement before our additions."""

    def last_executed_query(ask: Callable[..., Any], cursor: Any, sql: Any, params: Any) -> Any:
        if isinstance(cursor, Replay) and cursor.stands_for and hasattr(cursor, "mogrify"):
            try:
                return force_str(cursor.mogrify(*cursor.stands_for), errors="replace")
            except (TypeError, ValueError, connection.Database.Error):  # type: ignore[attr-defined]
                # The driver has refused a parameter, or it is mysqlclient and can't show bytes.
                generic = BaseDatabaseOperations.last_executed_query
                return generic(connection.ops, cursor, *cursor.stands_for)
        return ask(cursor, sql, params)

    _intercept(connection.ops, "last_executed_query", last_executed_query)


def in_atomic(connection: Connection) -> bool:
    return connection.in_atomic_block


def must_roll_back(connection: Connection) -> bool:
    return connection.needs_rollback


def is_closed(connection: Connection) -> bool:
    """Inside ``atomic()``, Django keeps hold of the driver's connection after closing it."""
    return connection.connection is None or connection.closed_in_transaction


class StandIn:
    """Takes the place of the driver's cursor inside Django's, below every wrapper."""

    def __init__(self, wrapper: Any) -> None:
        self._wrapper, self._cursor = wrapper, restore_cursor(wrapper)
        wrapper.cursor = self

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cursor, name)


def restore_cursor(wrapper: Any) -> Any:
    """Put the driver's own cursor back, and return it."""
    if isinstance(wrapper.cursor, StandIn):
        wrapper.cursor = wrapper.cursor._cursor
    return wrapper.cursor


class Interceptor(StandIn):
    """Sends ``execute()`` to a function of ours."""

    def __init__(self, wrapper: Any, execute: Callable[..., Any]) -> None:
        self.execute = execute
        super().__init__(wrapper)


class Replay(StandIn):
    """Gives the caller the result that it asked for, until the cursor's next statement."""

    lastrowid: int
    statusmessage: str

    def __init__(self, wrapper: Any, stands_for: tuple[str, Any] | None = None) -> None:
        #: The SQL and parameters that were sent, if we ran something else in their place.
        self.stands_for = stands_for
        self.show((), 0, -1)
        super().__init__(wrapper)

    def show(self, rows: Sequence[Any], width: int, rowcount: int) -> None:
        """The caller gets the first ``width`` columns of ``rows``."""
        self._rows = iter([tuple(row[:width]) for row in rows] if width else ())
        self._width, self.rowcount = width, rowcount

    @property
    def description(self) -> Any:
        return self._cursor.description[: self._width] if self._width else None

    def __getattr__(self, name: str) -> Any:
        if name in ("execute", "executemany", "executescript", "callproc", "close"):
            self._wrapper.cursor = self._cursor
        return getattr(self._cursor, name)

    def __iter__(self) -> Iterator[Any]:
        return self._rows

    def fetchone(self) -> Any:
        return next(self._rows, None)

    def fetchmany(self, size: int | None = None) -> list[Any]:
        return list(islice(self._rows, size or self._cursor.arraysize))

    def fetchall(self) -> list[Any]:
        return list(self._rows)
