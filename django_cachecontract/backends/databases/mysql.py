"""MariaDB and MySQL."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from django import db
from django.db.transaction import atomic

from ...compat.connections import Connection
from ...planning.tables import table_name
from .base import LAST_TABLE, Dialect, Location, Query, in_parts
from .facts import OUR_TRIGGERS, ColumnFacts, TableFacts, behind_view, tables_written

_NO_DATABASE, _ACCESS_DENIED, _NO_SUCH_TABLE = 1046, 1142, 1146
_IMPLICIT_COMMIT = re.compile(
    r"\s*(?:ALTER|RENAME|TRUNCATE|LOCK|(?:CREATE|DROP)(?!\s+(?:OR\s+REPLACE\s+)?TEMPORARY))\b", re.I
)
_TABLE_LOCKS = re.compile(r"\s*(UN)?LOCK\s+TABLES?\b", re.I)
_AUTOCOMMIT = re.compile(r"\s*SET\b[\s\w@.]*\bAUTOCOMMIT\s*:?=\s*'?(\w+)", re.I)


class MySQL(Dialect):
    by_key = " FORCE INDEX (PRIMARY)"
    path_sql = "DATABASE()"

    def locate(self, query: Query) -> Location | None:
        # information_schema hides the tables that the role has no rights on, so ask the table.
        try:
            [(name, _)] = query(f"SELECT DATABASE(), (SELECT 1 FROM {LAST_TABLE} LIMIT 0)")
        except db.Error as error:
            if error.args[:1] == (_ACCESS_DENIED,):
                return Location("", is_readable=False)
            if error.args[:1] in ((_NO_SUCH_TABLE,), (_NO_DATABASE,)):
                return None
            raise
        return Location("`{}`.".format(name.replace("`", "``").replace("%", "%%")))

    def has_left_its_schema(self, connection: Connection, query: Query) -> bool:
        configured = connection.settings_dict["NAME"].lower()
        return bool(configured) and str(query("SELECT DATABASE()")[0][0]).lower() != configured

    def identity_sql(self, prefix: str) -> str:
        name = prefix.encode().hex()
        # Aurora's readers set only the second.
        flags = [f"@@{flag} NOT IN ('0', 'OFF')" for flag in ("read_only", "innodb_read_only")]
        return f"CONCAT_WS(':', @@hostname, @@port, '{name}'), {' OR '.join(flags)}"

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

    def table_facts(self, query: Query, tables: Collection[str]) -> dict[str, TableFacts]:
        def ask(columns: str, view: str, rest: str = "", *params: object) -> list[Any]:
            schema = "trigger_schema" if view == "triggers" else "table_schema"
            source = f"information_schema.{view} WHERE {schema} = DATABASE()"
            return query(f"SELECT {columns} FROM {source} {rest}", params)

        spellings = {name.lower(): name for (name,) in ask("table_name", "tables")}
        views = dict(ask("LOWER(table_name), COALESCE(view_definition, '')", "views"))
        definitions = dict.fromkeys(spellings) | views
        triggers = ask(
            "LOWER(event_object_table), action_statement",
            *("triggers", "AND trigger_name NOT REGEXP %s", OUR_TRIGGERS),
        )
        written = tables_written((body for _, body in triggers), "mysql")
        found = {}
        for table in tables:
            if (name := table_name(table)) not in spellings:
                continue
            columns = ask(
                "column_name, LOWER(column_type), collation_name, generation_expression",
                *("columns", "AND table_name = %s ORDER BY ordinal_position", spellings[name]),
            )
            found[table] = TableFacts(
                columns={
                    # Even most binary collations ignore trailing spaces.
                    column.lower(): ColumnFacts(column, kind, bool(collation), bool(expression))
                    for column, kind, collation, expression in columns
                },
                is_view=name in views,
                view_tables=behind_view(name, definitions, "mysql") if name in views else None,
                has_triggers=any(on == name for on, _ in triggers),
                written_by_triggers=name in written,
            )
        return found

    def session_key(self, query: Query) -> object:
        return query("SELECT DATABASE()")[0]

    def delete_outbox_rows(self, query: Query, outbox: str, condition: str) -> None:
        # A DELETE may scan the table whatever the hint, unless it joins a list to the primary key.
        for part in in_parts(query(f"SELECT mark FROM {outbox} WHERE {condition}")):
            listed = " UNION ALL ".join(f"SELECT {outbox_id} AS id" for (outbox_id,) in part)
            query(
                f"DELETE {outbox} FROM ({listed}) listed "
                f"STRAIGHT_JOIN {outbox}{self.by_key} ON mark = id"
            )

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
