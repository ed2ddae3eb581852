"""Tells when a SQLite connection reads an old state of the database, even in autocommit.

In WAL mode, a query that isn't read to its end, as in a loop over ``iterator()``, holds the whole
connection to that query's snapshot. And a connection goes on reading a file that has been replaced.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

from ...compat.connections import Connection, follow_cursors
from .base import Query
from .sqlite import file_identity


class SQLiteLag:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._cursors: WeakSet[Any] = WeakSet()
        self._driver: Any = None
        self._path = ""
        self._file: str | None = None
        follow_cursors(connection, self._create_cursor)

    def _create_cursor(self, create: Callable[..., Any], name: str | None = None) -> Any:
        if self._driver is not self._connection.connection:
            self._driver = self._connection.connection
            self._path = os.path.abspath(self._connection.settings_dict["NAME"])
            self._file = file_identity(self._path)
        cursor = create(name)
        self._cursors.add(cursor)
        return cursor

    def is_behind(self, query: Query) -> bool:
        if self._driver is None or self._driver is not self._connection.connection:
            return False
        if file_identity(self._path) != self._file:
            return True
        # In the other journal modes, an unfinished query keeps everybody else from committing.
        return self._is_mid_query() and query("PRAGMA journal_mode")[0][0] == "wal"

    def _is_mid_query(self) -> bool:
        if not self._cursors:
            return False
        # The driver has no way to ask, but SQLite refuses to drop a collation during a query.
        try:
            self._driver.create_collation("cachecontract_probe", max)
            self._driver.create_collation("cachecontract_probe", None)
        except self._driver.OperationalError:
            return True
        return False
