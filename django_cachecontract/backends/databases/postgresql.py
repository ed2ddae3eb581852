"""PostgreSQL."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager

from django.db.transaction import atomic

from ...compat.connections import Connection
from ...planning.tables import table_name
from .base import LAST_TABLE, Dialect, Location, Query
from .facts import ALL_PRIVILEGES, OUR_TRIGGERS, ColumnFacts, TableFacts, tables_written

_FOREIGN_TRIGGER = f"NOT tgisinternal AND tgname !~ '{OUR_TRIGGERS}'"


def _family(start: str, step: str) -> str:
    return f"""ARRAY(
        WITH RECURSIVE family(id) AS (
            SELECT c.oid UNION SELECT {step} FROM pg_inherits JOIN family ON {start} = id
        ) SELECT lower(relname) FROM family JOIN pg_class ON oid = id WHERE id <> c.oid)"""


# Built-in functions have no rows in pg_depend, so any function that a view depends on is one that
# may read tables unseen.
_FACTS = f"""
SELECT spelling, relnamespace::regnamespace::text, relkind IN ('v', 'f'),
    behind.tables, behind.is_hidden, behind.row_security,
    EXISTS(SELECT FROM pg_rewrite WHERE ev_class = c.oid AND ev_type <> '1'),
    EXISTS(SELECT FROM pg_trigger WHERE tgrelid = c.oid AND {_FOREIGN_TRIGGER}),
    ARRAY(SELECT p FROM unnest(%s::text[]) p WHERE has_table_privilege(c.oid, p)),
    {_family("inhparent", "inhrelid")}, {_family("inhrelid", "inhparent")},
    (SELECT json_agg(json_build_array(
            attname, format_type(atttypid, atttypmod),
            NOT coalesce(collisdeterministic, true)
                OR coalesce(nullif(typbasetype, 0), atttypid)::regtype::text ~ 'citext|^character$',
            attgenerated <> ''
        ) ORDER BY attnum)
        FROM pg_attribute JOIN pg_type t ON t.oid = atttypid
        LEFT JOIN pg_collation l ON l.oid = attcollation
        WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped)
FROM unnest(%s::text[]) spelling JOIN pg_class c ON c.oid = to_regclass(spelling),
LATERAL (
    WITH RECURSIVE used(id, is_function) AS (
        SELECT c.oid, false UNION
        SELECT refobjid, refclassid = 'pg_proc'::regclass FROM used
        JOIN pg_class v ON v.oid = id AND v.relkind = 'v' AND NOT is_function
        JOIN pg_rewrite r ON ev_class = id AND ev_type = '1'
        JOIN pg_depend ON classid = 'pg_rewrite'::regclass AND objid = r.oid
            AND refclassid IN ('pg_class'::regclass, 'pg_proc'::regclass)
    )
    SELECT array_agg(lower(relname)) FILTER (WHERE relkind <> 'v') AS tables,
        bool_or(is_function OR relkind = 'f') AS is_hidden, bool_or(relrowsecurity) AS row_security
    FROM used LEFT JOIN pg_class u ON u.oid = id AND NOT is_function
) behind"""

_TRIGGER_BODIES = f"""
SELECT prosrc FROM pg_proc WHERE oid IN (SELECT tgfoid FROM pg_trigger WHERE {_FOREIGN_TRIGGER})
UNION SELECT substring(pg_get_ruledef(oid) FROM ' DO .*') FROM pg_rewrite WHERE ev_type <> '1'"""

# A catalog row's xmin is the transaction that last changed it.
_VERSION = """
SELECT current_user::text, sum(c.xmin::text::bigint), {}
FROM unnest(%s::text[]) spelling JOIN pg_class c ON c.oid = to_regclass(spelling)""".format(
    ", ".join(
        f"sum((SELECT sum(xmin::text::bigint) FROM {catalog} WHERE {table} = c.oid))"
        for catalog, table in [
            ("pg_attribute", "attrelid"),
            ("pg_trigger", "tgrelid"),
            ("pg_rewrite", "ev_class"),
            ("pg_inherits", "inhparent"),
        ]
    )
)


class PostgreSQL(Dialect):
    lock_for = {"UPDATE": " FOR NO KEY UPDATE", "DELETE": " FOR UPDATE"}
    lock_if_free = " FOR UPDATE SKIP LOCKED"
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
        written = tables_written((body for (body,) in query(_TRIGGER_BODIES)), "postgresql")
        found = {}
        for row in query(_FACTS, [sorted(ALL_PRIVILEGES), _reachable(query, tables)]):
            table, schema, is_view, behind, is_hidden, row_security, rules, triggers = row[:8]
            privileges, children, parents, columns = row[8:]
            found[table] = TableFacts(
                schema=schema,
                columns={column[0].lower(): ColumnFacts(*column) for column in columns or ()},
                is_view=is_view,
                view_tables=frozenset(behind or ()) if is_view and not is_hidden else None,
                row_security=row_security,
                has_rules=rules,
                has_triggers=triggers,
                written_by_triggers=not written.isdisjoint(
                    [table_name(table), *children, *parents]
                ),
                privileges=frozenset(privileges),
                children=frozenset(children),
                parents=frozenset(parents),
            )
        return found

    def schema_version(self, query: Query, tables: Collection[str]) -> object:
        return query(_VERSION, [_reachable(query, tables)])

    def session_key(self, query: Query) -> object:
        return query("SELECT current_user::text, current_schemas(true)::text")[0]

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


def _reachable(query: Query, tables: Collection[str]) -> list[str]:
    """Leaves out tables in schemas that the role may not use: looking one up is an error."""
    schemas = {table: table.rpartition('"."')[0][1:] for table in tables}
    usable = {""}
    if any(schemas.values()):
        allowed = "SELECT nspname::text FROM pg_namespace WHERE has_schema_privilege(oid, 'USAGE')"
        usable.update(name for (name,) in query(allowed))
    return [table for table, schema in schemas.items() if schema in usable]
