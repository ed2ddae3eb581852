"""Runs a write, and learns the watched columns of its rows as they were before and after.

Values come from the database, under the rows' locks, and never from an instance, which may be
outdated. When they can't be known for sure, the change is widened rather than guessed.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from msgspec.structs import replace

from ..backends.connection_state import ConnectionState
from ..compat.connections import Replay
from ..outbox import log
from ..planning.changes import Change
from ..planning.dependency_keys import canonical
from .routes import Target

#: A statement that changes more rows than this invalidates a tenant or a table, not single keys.
MAX_ROWS = 500
MAX_PAYLOAD = 256 * 1024

Row = tuple[Any, ...]
#: Runs SQL in the statement's place, on the caller's cursor.
Execute = Callable[[Any, Any], Any]


class Capture:
    def __init__(
        self,
        state: ConnectionState,
        target: Target,
        execute: Execute,
        params: Sequence[Any],
        cursor: Any,
    ) -> None:
        self.state, self.target, self.statement = state, target, target.statement
        self.execute, self.params, self.cursor = execute, params, cursor
        #: What the driver returned.
        self.result: Any = None

    def run_as_one_statement(self, prefix: str) -> tuple[int, Change] | None:
        """Returns the outbox row that it wrote, or None if it changed no row."""
        target, params, outbox_id = self.target, self.params, log.new_outbox_id()
        head, where, _ = self.statement.counts
        if target.moved:
            params = [*params[: head + where], *params[head:]]
        sql = target.as_one_statement(prefix)
        self.result = self.execute(sql, [*params, target.payload_opening, outbox_id])
        rows = self._take_rows(added=1)
        return (outbox_id, Change.decode(rows[0][0])) if rows else None

    def run(self, sql: str) -> Change | None:
        """Inside a transaction. Returns None if no row was written."""
        statement, target, state = self.statement, self.target, self.state
        can_return = state.dialect.returns_rows(state.connection, statement.verb)
        before: list[Row] = []
        if statement.verb == "INSERT":
            arrays = self.params[0] if statement.listed_rows is None and self.params else None
            if (statement.listed_rows or (len(arrays) if type(arrays) is list else 1e9)) > MAX_ROWS:
                self.result = self.execute(sql, self.params)
                return target.whole
        elif target.moved or not target.is_single_row or not can_return:
            before = self._lock_rows(can_return)
            if len(before) > MAX_ROWS:
                self.result = self.execute(sql, self.params)
                # A column that WHERE fixes, such as the tenant's, is the same in every row.
                fixed = [c for c in target.watched if c in statement.pinned - target.moved]
                return self._change(fixed, before[:1])

        after = self._run_returning() if can_return else self._run_and_reread(sql, before)
        if after is None:
            return target.whole
        if not after:
            return None
        if not target.moved:
            return self._change(target.watched, after)
        width = len(target.table.primary_key)
        if {_key(row, width) for row in after} <= {_key(row, width) for row in before}:
            return self._change(target.watched, before + after)
        # Rows that we hadn't locked were written, so what they held before is unknown.
        return self._change([name for name in target.watched if name not in target.moved], after)

    def _lock_rows(self, can_return: bool) -> list[Row]:
        """The rows that the statement will write, or more than ``MAX_ROWS`` of them."""
        statement, state = self.statement, self.state
        head, count, _ = statement.counts
        where, params = statement.where, self.params[head : head + count]
        limit = f"LIMIT {MAX_ROWS + 1}"
        if not (can_return or self.target.is_single_row) and (
            state.isolation() == "read committed"
        ):
            # InnoDB's locking read waits for each locked row that it scans, and its UPDATE doesn't.
            found = self._select(where, params, limit)
            if not 0 < len(found) <= MAX_ROWS:
                return found
            among, keys = self._among(found)
            where, params = f"({among}) AND ({where or '1 = 1'})", [*keys, *params]
        return self._select(where, params, limit + state.dialect.lock_for[statement.verb])

    def _among(self, rows: list[Row]) -> tuple[str, list[Any]]:
        primary_key = self.target.table.primary_key
        one = " AND ".join(f"{self.target.columns[name]} = %s" for name in primary_key)
        params = [value for row in rows for value in row[: len(primary_key)]]
        return " OR ".join([f"({one})"] * len(rows)), params

    def _select(self, where: str, params: Sequence[Any], ending: str) -> list[Row]:
        return self.state.query(
            f"SELECT {', '.join(self.target.columns.values())} FROM {self.statement.target} "
            f"WHERE {where or '1 = 1'} {ending}",
            params,
        )

    def _run_returning(self) -> list[Row]:
        columns = self.target.columns
        returning = self.target.returning + ", ".join(columns.values())
        self.result = self.execute(f"{self.statement.body} RETURNING {returning}", self.params)
        return self._take_rows(added=len(columns))

    def _run_and_reread(self, sql: str, before: list[Row]) -> list[Row] | None:
        statement, primary_key = self.statement, self.target.table.primary_key
        self.result = self.execute(sql, self.params)
        if statement.verb == "INSERT" or not (statement.repeatable or self.target.is_single_row):
            return None
        if self.cursor.rowcount > len(before) or not {*primary_key}.isdisjoint(statement.assigned):
            return None
        if not (before and self.target.moved):
            return before
        # A locking read sees the latest rows, whatever the transaction's snapshot.
        return self._select(*self._among(before), "FOR UPDATE")

    def _take_rows(self, added: int) -> list[Row]:
        """Read the columns that we added, and leave the caller the result that it asked for."""
        rows = self.cursor.fetchall()
        width = 0
        if self.statement.returning:
            width = len(rows[0] if rows else self.cursor.description) - added
        replay = Replay(self.cursor, rows, width)
        if rows and not width and self.state.connection.vendor == "mysql":
            first = rows[0][0]  # RETURNING takes the place of the generated id.
            replay.lastrowid = first if isinstance(first, int) else 0
        if hasattr(self.result, "fetchall"):  # Some drivers return their cursor.
            self.result = replay
        return [row[width:] for row in rows]

    def _change(self, columns: Sequence[str], rows: list[Row]) -> Change:
        places = [list(self.target.columns).index(name) for name in columns]
        images = tuple({tuple([canonical(row[i]) for i in places]): None for row in rows})
        size = sum(len(value or "") + 3 for image in images for value in image)
        # SQLite's RETURNING may turn integers into floats when a table's first column is REAL.
        is_inexact = any(type(row[i]) is float for row in rows for i in places)
        if not columns or size > MAX_PAYLOAD or is_inexact:
            return self.target.whole
        return replace(self.target.whole, columns=tuple(columns), rows=images)


def _key(row: Row, width: int) -> tuple[str, ...]:
    return tuple([str(bytes(v) if type(v) is memoryview else v) for v in row[:width]])
