"""PostgreSQL."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager

from django.db.transaction import atomic

from ...compat.connections import Connection
from . import postgresql_catalog
from .base import LAST_TABLE, Dialect, Location, Query
from .facts import TableFacts


class PostgreSQL(Dialect):
    lock_if_free = " FOR UPDATE SKIP LOCKED"
    has_row_security = True
    path_sql = "current_setting('search_path')"

    def locate(self, query: Query) -> Location | None:
        found = query(
            "SELECT relnamespace::regnamespace::text, has_table_privilege(oid, 'SELECT'), "
            "EXISTS(SELECT FROM pg_attribute WHERE attrelid = to_regclass('cachecontract_log') "
            "AND attname = 'horizon') FROM pg_class WHERE oid = to_regclass(%s)",
            [LAST_TABLE],
        )
        return Location(found[0][0].replace("%", "%%") + ".", *found[0][1:]) if found else None

    def has_left_its_schema(self, connection: Connection, query: Query) -> bool:
        return query("SELECT source FROM pg_settings WHERE name = 'search_path'") == [("session",)]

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

    def table_facts(self, query: Query, tables: Collection[str]) -> dict[str, TableFacts]:
        return postgresql_catalog.table_facts(query, tables)

    def schema_version(self, query: Query, tables: Collection[str]) -> object:
        return postgresql_catalog.schema_version(query, tables)

    def session_key(self, query: Query) -> object:
        return query("SELECT current_user::text, current_schemas(true)::text")[0]

    @contextmanager
    def unobtrusive_transaction(self, connection: Connection, query: Query) -> Iterator[None]:
        with atomic(using=connection.alias):
            query("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
            yield
