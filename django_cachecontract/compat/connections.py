"""Hooks on one database connection. No Django class is patched."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

from django.db.backends.base.base import BaseDatabaseWrapper

Connection = BaseDatabaseWrapper
_DISCARD: deque[Any] = deque(maxlen=1)


def intercept(connection: Connection, method: str, around: Callable[..., Any]) -> None:
    """Call ``around(original, *args)`` in the method's place.

    ``on_commit`` can't do this job: an earlier hook may read the cache or raise, and it refuses
    transactions that are managed by hand.
    """
    setattr(connection, method, partial(around, getattr(connection, method)))


def mute_query_log(connection: Connection) -> Any:
    """Returns what ``restore_query_log`` takes."""
    log, connection.queries_log = connection.queries_log, _DISCARD
    return log


def restore_query_log(connection: Connection, log: Any) -> None:
    connection.queries_log = log


def is_observed(connection: Connection) -> bool:
    """Whether the query log or somebody else's wrapper would see a rewritten statement."""
    return connection.queries_logged or len(connection.execute_wrappers) > 1


def test_case_block(connection: Connection) -> object | None:
    """The innermost ``atomic()`` that a ``TestCase`` opened, if there is one."""
    blocks: list[Any] = connection.atomic_blocks
    if not (blocks and blocks[0]._from_testcase):
        return None
    return [block for block in blocks if block._from_testcase][-1]  # type: ignore[no-any-return]


def in_own_atomic(connection: Connection) -> bool:
    """Whether the application, as opposed to a ``TestCase``, has an ``atomic()`` open."""
    blocks: list[Any] = connection.atomic_blocks
    return bool(blocks) and not blocks[-1]._from_testcase


def running_tests() -> bool:
    state = getattr(sys.modules.get("django.test.utils"), "_TestState", None)
    return hasattr(state, "saved_data")


class Replay:
    """Stands in for a driver's cursor whose result we have read, until its next statement."""

    lastrowid: int

    def __init__(self, wrapper: Any, rows: Sequence[Any], width: int) -> None:
        """The caller gets the first ``width`` columns of ``rows``."""
        self._wrapper, self._cursor, self._width = wrapper, wrapper.cursor, width
        self._rows = iter([tuple(row[:width]) for row in rows] if width else ())
        self.rowcount = len(rows)
        wrapper.cursor = self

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
