"""The SQL that differs between the supported databases."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

from django.db.transaction import atomic

from ..internals.connections import Connection

Query = Callable[..., list[Any]]
#: Migrations create this table last, so where it exists the others do.
LAST_TABLE = "cachecontract_switch"
_IMPLICIT_COMMIT = re.compile(
    r"\s*(?:ALTER|RENAME|TRUNCATE|LOCK|(?:CREATE|DROP)(?!\s+(?:OR\s+REPLACE\s+)?TEMPORARY))\b", re.I
)
_TABLE_LOCKS = re.compile(r"\s*(UN)?LOCK\s+TABLES?\b", re.I)
_AUTOCOMMIT = re.compile(r"\s*SET\b[\s\w@.]*\bAUTOCOMMIT\s*:?=\s*'?(\w+)", re.I)


def file_identity(path: str) -> str | None:
    try:
        file = os.stat(path)
    except OSError:
        return None
    return f"{file.st_dev}:{file.st_ino}"


class Dialect:
    begin = "BEGIN"
    #: An outbox row's payload, in a form that can be fetched whatever it holds.
    payload = "payload"
    #: Appended to a SELECT to hold its rows until the statement that changes them.
    lock_for = {"UPDATE": " FOR UPDATE", "DELETE": " FOR UPDATE"}
    #: The same, for a SELECT in an unobtrusive transaction.
    lock_if_free = " FOR UPDATE"

    def locate(self, query: Query) -> str | None:
        """What goes before our tables' names, or None where they don't exist."""
        raise NotImplementedError

    def identity_sql(self, prefix: str) -> str:
        """Two columns: what sets this database apart from its copies, and whether it may lag."""
        raise NotImplementedError

    def identity(self, reported: object) -> str:
        return str(reported)

    def seconds_ago(self, seconds: float) -> str:
        raise NotImplementedError

    def returns_rows(self, connection: Connection, verb: str) -> bool:
        """Whether this kind of statement takes RETURNING."""
        return bool(connection.features.can_return_rows_from_bulk_insert)

    def in_transaction(self, connection: Connection) -> bool | None:
        """What the driver says, or None if it can't tell."""
        return None

    def commits_by_itself(self, sql: str) -> bool:
        """Whether this statement commits an open transaction, without saying so."""
        return False

    def session_state(self, sql: str) -> tuple[str, bool] | None:
        """A state that it enters or leaves, in which a transaction of ours would do harm."""
        return None

    def has_failed(self, connection: Connection) -> bool:
        """Whether COMMIT would roll back."""
        return False

    def isolation(self, connection: Connection, query: Query, *, customised: bool) -> str:
        return "repeatable read"

    def is_busy(self, error: BaseException | None) -> bool:
        """Whether the driver's error means that somebody else holds a lock."""
        return False

    def has_written(self, query: Query) -> bool | None:
        """Whether the open transaction wrote anything, by any means. None if that's unknown."""
        return None

    def describe(self, query: Query, tables: Collection[str]) -> tuple[list[str], bool]:
        """The schemas that hold these tables now, and whether any has row-level security."""
        return [], False

    @contextmanager
    def unobtrusive_transaction(self, connection: Connection, query: Query) -> Iterator[None]:
        """For upkeep. It neither queues behind the application's transactions nor fails them."""
        with atomic(using=connection.alias):
            yield


class PostgreSQL(Dialect):
    lock_for = {"UPDATE": " FOR NO KEY UPDATE", "DELETE": " FOR UPDATE"}
    lock_if_free = " FOR UPDATE SKIP LOCKED"

    def locate(self, query: Query) -> str | None:
        found = query(
            "SELECT relnamespace::regnamespace::text FROM pg_class WHERE oid = to_regclass(%s)",
            [LAST_TABLE],
        )
        return found[0][0].replace("%", "%%") + "." if found else None

    def identity_sql(self, prefix: str) -> str:
        # The start time separates disk-level clones, and a server from itself before a recovery.
        return (
            "concat_ws(':', extract(epoch FROM pg_postmaster_start_time()), "
            "(SELECT oid FROM pg_database WHERE datname = current_database()), "
            f"(SELECT tableoid FROM {prefix}cachecontract_log)), pg_is_in_recovery()"
        )

    def seconds_ago(self, seconds: float) -> str:
        return f"statement_timestamp() - interval '{seconds:f} seconds'"

    def in_transaction(self, connection: Connection) -> bool:
        return connection.connection.info.transaction_status in (2, 3)

    def has_failed(self, connection: Connection) -> bool:
        return connection.connection.info.transaction_status in (3, 4)

    def isolation(self, connection: Connection, query: Query, *, customised: bool) -> str:
        return str(query("SHOW transaction_isolation")[0][0]).replace("uncommitted", "committed")

    def has_written(self, query: Query) -> bool:
        return query("SELECT pg_current_xact_id_if_assigned()")[0][0] is not None

    def describe(self, query: Query, tables: Collection[str]) -> tuple[list[str], bool]:
        found = query(
            "SELECT relnamespace::regnamespace::text, relrowsecurity FROM pg_class "
            "WHERE lower(relname) = ANY(%s) AND pg_table_is_visible(oid) ORDER BY relname",
            [list(tables)],
        )
        return [schema for schema, _ in found], any(secured for _, secured in found)

    @contextmanager
    def unobtrusive_transaction(self, connection: Connection, query: Query) -> Iterator[None]:
        with atomic(using=connection.alias):
            query("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
            yield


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


DIALECTS: dict[str, Dialect] = {"postgresql": PostgreSQL(), "sqlite": SQLite(), "mysql": MySQL()}
