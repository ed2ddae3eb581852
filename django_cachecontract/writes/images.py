"""Runs a write, and learns the watched columns of its rows as they were before and after.

Values come from the database, under the rows' locks, and never from an instance, which may be
outdated. When they can't be known for sure, the change is widened rather than guessed.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from ..declarations.changes import Change, canonical
from ..declarations.tables import Table
from ..internals.connections import Replay
from ..stores import outbox
from ..stores.transactions import Transaction
from .statements import Write

#: A statement that changes more rows than this invalidates a tenant or a table, not single keys.
MAX_ROWS = 500
MAX_PAYLOAD = 256 * 1024

Row = tuple[Any, ...]


@dataclass
class Capture:
    transaction: Transaction
    statement: Write
    table: Table
    #: The columns to learn, by lower-case name, as SQL. The primary key comes first.
    columns: dict[str, str]
    #: Those that watches are keyed by.
    watched: frozenset[str]
    params: Sequence[Any]
    cursor: Any
    #: Runs SQL in the statement's place, on the caller's cursor.
    execute: Callable[[str, Sequence[Any]], Any]
    original_sql: str

    @property
    def changed(self) -> tuple[str, ...] | None:
        return self.statement.assigned if self.statement.verb == "UPDATE" else None

    @property
    def moves_rows(self) -> bool:
        """Whether a watched column may end with another value than it had."""
        assigned = self.statement.assigned
        return bool(assigned) and not self.watched.isdisjoint([*assigned, *self.table.generated])

    @property
    def is_single_row(self) -> bool:
        if self.statement.verb == "INSERT":
            return self.statement.listed_rows == 1
        return self.statement.pinned.issuperset(self.table.primary_key)

    @property
    def where_params(self) -> Sequence[Any]:
        head, where, _ = self.statement.counts
        return self.params[head : head + where]

    def run(self) -> Change | None:
        """Inside a transaction. Returns None if no row was written."""
        statement = self.statement
        before: list[Row] = []
        if statement.verb == "INSERT":
            arrays = self.params[0] if statement.listed_rows is None and self.params else None
            if (statement.listed_rows or (len(arrays) if type(arrays) is list else 1e9)) > MAX_ROWS:
                return self._run_plainly()
        elif self.moves_rows or not self.is_single_row or not self._can_return:
            lock = self.transaction.dialect.lock_for[statement.verb]
            before = self._select(statement.where, self.where_params, f"LIMIT {MAX_ROWS + 1}{lock}")
            if len(before) > MAX_ROWS:
                return self._run_plainly(sample=before[0])

        after = self._run_returning() if self._can_return else self._run_and_reread(before)
        if after is None:
            return self._change((), [])
        if not after:
            return None
        columns = [name for name in self.columns if name in self.watched]
        if self.moves_rows:
            width = len(self.table.primary_key)
            if not {_key(row, width) for row in after} <= {_key(row, width) for row in before}:
                # Rows that we hadn't locked were written, so what they held before is unknown.
                moved = {*statement.assigned, *self.table.generated}
                columns, before = [name for name in columns if name not in moved], []
            after = before + after
        return self._change(columns, after)

    def run_as_one_statement(self, prefix: str) -> tuple[int, Change] | None:
        """On PostgreSQL, for one row: lock, write and record it in one round trip."""
        statement, mark = self.statement, outbox.new_mark()
        columns = [name for name in self.columns if name in self.watched]
        image = f"json_build_array({', '.join(self.columns[name] for name in columns)})"
        head, where, _ = statement.counts
        sql, params, images = statement.body, [*self.params[: head + where]], image
        if self.moves_rows:
            sql = (
                f"{statement.head} FROM (SELECT {image} AS cc_before FROM {statement.target} "
                f"WHERE {statement.where} FOR NO KEY UPDATE) cc_old WHERE {statement.where}"
            )
            params += self.where_params
            images = f"cc_before, {image}"
        opening = Change(statement.table, statement.verb, changed=self.changed).encode()[:-1]
        opening += f',"columns":{_json_list(columns)},"rows":'
        self.execute(
            f"WITH cc_written AS ({sql} RETURNING {self._returning}"
            f"%s || json_build_array({images})::text || '}}' AS cc_change), cc_logged AS "
            f"({outbox.insert_sql(prefix)} SELECT %s, cc_change FROM cc_written) "
            "SELECT * FROM cc_written",
            [*params, *self.params[head + where :], opening, mark],
        )
        rows = self._take_rows(added=1)
        return (mark, Change.decode(rows[0][0])) if rows else None

    @property
    def _can_return(self) -> bool:
        transaction = self.transaction
        return transaction.dialect.returns_rows(transaction.connection, self.statement.verb)

    @property
    def _returning(self) -> str:
        return f"{self.statement.returning}, " if self.statement.returning else ""

    def _select(self, where: str, params: Sequence[Any], ending: str) -> list[Row]:
        return self.transaction.query(
            f"SELECT {', '.join(self.columns.values())} FROM {self.statement.target} "
            f"WHERE {where or '1 = 1'} {ending}",
            params,
        )

    def _run_plainly(self, sample: Row | None = None) -> Change:
        self.execute(self.original_sql, self.params)
        # A column that WHERE fixes, such as the tenant's, is the same in every row.
        fixed = self.statement.pinned & self.watched - {*self.statement.assigned}
        columns = [name for name in self.columns if name in fixed - self.table.generated]
        return self._change(columns, [sample]) if sample and columns else self._change((), [])

    def _run_returning(self) -> list[Row]:
        returning = self._returning + ", ".join(self.columns.values())
        self.execute(f"{self.statement.body} RETURNING {returning}", self.params)
        return self._take_rows(added=len(self.columns))

    def _run_and_reread(self, before: list[Row]) -> list[Row] | None:
        statement, primary_key = self.statement, self.table.primary_key
        self.execute(self.original_sql, self.params)
        if statement.verb == "INSERT" or not statement.repeatable:
            return None
        if self.cursor.rowcount > len(before) or not {*primary_key}.isdisjoint(statement.assigned):
            return None
        if not (before and self.moves_rows):
            return before
        one = " AND ".join(f"{self.columns[name]} = %s" for name in primary_key)
        params = [value for row in before for value in row[: len(primary_key)]]
        # A locking read sees the latest rows, whatever the transaction's snapshot.
        return self._select(" OR ".join([f"({one})"] * len(before)), params, "FOR UPDATE")

    def _take_rows(self, added: int) -> list[Row]:
        """Read the columns that we added, and leave the caller the result that it asked for."""
        rows = self.cursor.fetchall()
        width = len(self.cursor.description) - added
        as_asked: dict[str, Any] = {}
        if self.transaction.connection.vendor == "mysql" and rows and not width:
            first = rows[0][0]  # RETURNING takes the place of the generated id.
            as_asked["lastrowid"] = first if isinstance(first, int) else 0
        Replay(self.cursor, rows, width, rowcount=len(rows), **as_asked)
        return [tuple(row[width:]) for row in rows]

    def _change(self, columns: Sequence[str], rows: list[Row]) -> Change:
        places = [list(self.columns).index(name) for name in columns]
        images = tuple({tuple([canonical(row[i]) for i in places]): None for row in rows})
        size = sum(len(value or "") + 3 for image in images for value in image)
        if not columns or size > MAX_PAYLOAD:
            return Change(self.statement.table, self.statement.verb, changed=self.changed)
        return Change(
            self.statement.table, self.statement.verb, tuple(columns), images, self.changed
        )


def _key(row: Row, width: int) -> tuple[str, ...]:
    return tuple([str(bytes(v) if type(v) is memoryview else v) for v in row[:width]])


def _json_list(names: Sequence[str]) -> str:
    return msgspec.json.encode(names).decode()
