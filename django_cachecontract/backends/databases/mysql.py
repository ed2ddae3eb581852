"""MariaDB and MySQL."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager

from django.db.transaction import atomic

from ...compat.connections import Connection
from .base import LAST_TABLE, Dialect, Query

_IMPLICIT_COMMIT = re.compile(
    r"\s*(?:ALTER|RENAME|TRUNCATE|LOCK|(?:CREATE|DROP)(?!\s+(?:OR\s+REPLACE\s+)?TEMPORARY))\b", re.I
)
_TABLE_LOCKS = re.compile(r"\s*(UN)?LOCK\s+TABLES?\b", re.I)
_AUTOCOMMIT = re.compile(r"\s*SET\b[\s\w@.]*\bAUTOCOMMIT\s*:?=\s*'?(\w+)", re.I)


class MySQL(Dialect):
    def locate(self, query: Query) -> str | None:
        found = query(
            "SELECT DATABASE() FROM information_schema.tables "
            "WHERE table_schema = DATABASE() AND table_name = %s",
            [LAST_TABLE],
        )
        return "`{}`.".format(found[0][0].replace("`", "``").replace("%", "%%")) if found else None

    def identity_sql(self, prefix: str) -> str:
        name = prefix.encode().hex()
        return f"CONCAT_WS(':', @@hostname, @@port, '{name}'), @@read_only NOT IN ('0', 'OFF')"

    def seconds_ago(self, seconds: float) -> str:
        return f"CURRENT_TIMESTAMP(6) - INTERVAL {int(seconds * 1e6)} MICROSECOND"

    def is_busy(self, error: BaseException | None) -> bool:
        return error is not None and error.args[:1] in ((1205,), (1213,))  # Timeout, deadlock.

    def commits_by_itself(self, sql: str) -> bool:
        return bool(_IMPLICIT_COMMIT.match(sql))

    def session_state(self, sql: str) -> tuple[str, bool] | None:
        if found := _TABLE_LOCKS.match(sql):
            return "LOCK TABLES", not found[1]
        if found := _AUTOCOMMIT.match(sql):
            return "SET autocommit = 0", found[1].upper() in ("0", "OFF", "FALSE")
        return None

    def returns_rows(self, connection: Connection, verb: str) -> bool:
        return verb != "UPDATE" and super().returns_rows(connection, verb)

    def isolation(self, connection: Connection, query: Query, *, customised: bool) -> str:
        configured = getattr(connection, "isolation_level", None)
        return configured if configured and not customised else "repeatable read"

    @contextmanager
    def unobtrusive_transaction(self, connection: Connection, query: Query) -> Iterator[None]:
        # InnoDB locks the rows that it scans, and those may include a writer's uncommitted one.
        [(patience,)] = query("SELECT @@SESSION.innodb_lock_wait_timeout")
        query("SET SESSION innodb_lock_wait_timeout = 0")  # MySQL makes that one second.
        try:
            with atomic(using=connection.alias):
                yield
        finally:
            query(f"SET SESSION innodb_lock_wait_timeout = {int(patience)}")
