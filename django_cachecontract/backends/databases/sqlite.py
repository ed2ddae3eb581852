"""SQLite."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import pairwise

from django.db import OperationalError
from django.db.transaction import atomic

from ...compat.connections import Connection
from ...planning.lexer import tokens_of
from ...planning.tables import table_name
from .base import LAST_TABLE, Dialect, Location, Query
from .facts import OUR_TRIGGERS, ColumnFacts, TableFacts, behind_view, tables_written

_COLUMNS = "SELECT name, lower(type), hidden > 1 FROM pragma_table_xinfo(%s)"


def file_identity(path: str) -> str | None:
    try:
        file = os.stat(path)
    except OSError:
        return None
    return f"{file.st_dev}:{file.st_ino}"


def _collated(definition: str) -> set[str]:
    """The columns with a collation other than the default. Only the table's own text says."""
    if "collate" not in definition.lower():
        return set()
    found, column = set(), ""
    for token, after in pairwise(tokens_of(definition, "sqlite")):
        if (token.text, token.depth) in (("(", 0), (",", 1)):
            column = after.name or after.text.strip("'").lower()
        elif token.text == "COLLATE" and after.name != "binary":
            found.add(column)
    return found


class SQLite(Dialect):
    # Upgrading a read lock fails at once when another writer is ahead, so start as a writer.
    begin = "BEGIN IMMEDIATE"
    lock_if_free = ""
    payload = "CAST(payload AS BLOB)"

    def locate(self, query: Query) -> Location | None:
        found = query("SELECT 1 FROM sqlite_master WHERE name = %s", [LAST_TABLE])
        return Location("") if found else None

    def add_outbox_row(self, query: Query, outbox: str, outbox_id: int, payload: str) -> None:
        # The application may ask for last_insert_rowid(), so our row takes the rowid that it gives.
        query(f"UPDATE {outbox} SET rowid = random() WHERE rowid = last_insert_rowid()")
        query(
            f"INSERT INTO {outbox} (mark, payload, rowid) VALUES (%s, %s, last_insert_rowid())",
            [outbox_id, payload],
        )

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

    def table_facts(self, query: Query, tables: Collection[str]) -> dict[str, TableFacts]:
        rows = query("SELECT type, name, lower(tbl_name), sql FROM sqlite_master")
        texts = {table: sql for kind, _, table, sql in rows if kind in ("table", "view")}
        views = {table: sql for kind, _, table, sql in rows if kind == "view"}
        definitions = dict.fromkeys(texts) | views
        triggers = [r[2:] for r in rows if r[0] == "trigger" and not re.match(OUR_TRIGGERS, r[1])]
        written = tables_written((sql for _, sql in triggers), "sqlite")
        found = {}
        for table in tables:
            if (name := table_name(table)) not in texts:
                continue
            behind = behind_view(name, definitions, "sqlite") if name in views else None
            collated = _collated(texts[name])
            # A view's columns may come from any of its tables'.
            is_loose = name in views and any(_collated(texts[t]) for t in [name, *(behind or ())])
            try:
                columns = query(_COLUMNS, [name])
            except OperationalError as error:
                if self.is_busy(error.__cause__):
                    raise
                columns = []  # A view whose table has gone, or a virtual table without its module.
            found[table] = TableFacts(
                columns={
                    column.lower(): ColumnFacts(
                        column, kind, is_loose or column.lower() in collated, bool(generated)
                    )
                    for column, kind, generated in columns
                },
                is_view=name in views,
                view_tables=behind,
                has_triggers=any(on == name for on, _ in triggers),
                written_by_triggers=name in written,
            )
        return found

    def schema_version(self, query: Query, tables: Collection[str]) -> object:
        return query("PRAGMA schema_version")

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
