"""PostgreSQL."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager

from django.db.transaction import atomic

from ...compat.connections import Connection
from .base import LAST_TABLE, Dialect, Query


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
