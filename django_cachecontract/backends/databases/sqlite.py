"""SQLite."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager

from django.db.transaction import atomic

from ...compat.connections import Connection
from .base import LAST_TABLE, Dialect, Query


def file_identity(path: str) -> str | None:
    try:
        file = os.stat(path)
    except OSError:
        return None
    return f"{file.st_dev}:{file.st_ino}"


class SQLite(Dialect):
    # Upgrading a read lock fails at once when another writer is ahead, so start as a writer.
    begin = "BEGIN IMMEDIATE"
    lock_for = {"UPDATE": "", "DELETE": ""}
    lock_if_free = ""
    payload = "CAST(payload AS BLOB)"

    def locate(self, query: Query) -> str | None:
        return "" if query("SELECT 1 FROM sqlite_master WHERE name = %s", [LAST_TABLE]) else None

    def identity_sql(self, prefix: str) -> str:
        return "(SELECT file FROM pragma_database_list WHERE name = 'main'), 0"

    def identity(self, reported: object) -> str:
        # In memory, or unlinked: no other process can open it.
        return file_identity(str(reported)) or f"process {os.getpid()}"

    def seconds_ago(self, seconds: float) -> str:
        return f"strftime('%%Y-%%m-%%d %%H:%%M:%%f', 'now', '-{seconds:f} seconds')"

    def is_busy(self, error: BaseException | None) -> bool:
        return getattr(error, "sqlite_errorname", "").startswith(("SQLITE_BUSY", "SQLITE_LOCKED"))

    def in_transaction(self, connection: Connection) -> bool:
        return bool(connection.connection.in_transaction)

    @contextmanager
    def unobtrusive_transaction(self, connection: Connection, query: Query) -> Iterator[None]:
        [(patience,)] = query("PRAGMA busy_timeout")
        query("PRAGMA busy_timeout = 50")
        try:
            with atomic(using=connection.alias):
                query("UPDATE cachecontract_log SET id = id")  # Takes the write lock.
                yield
        finally:
            query(f"PRAGMA busy_timeout = {int(patience)}")
