"""Adds RETURNING, and reads the rows as they come: any write on SQLite, and MariaDB's INSERT.

Only SQLite needs old values here. It reads them first, which is safe under its one write lock.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from ...compat.connections import Replay
from ...planning.changes import Change
from ..call import Call
from .base import OutboxRow, RowCapture
from .images import Images, Row


class Returning(RowCapture):
    def is_our_fault(self, error: BaseException | None) -> bool:
        return "no such column" in str(error) or "Unknown column" in str(error)

    @cached_property
    def _added(self) -> tuple[str, ...]:
        """The primary key comes first."""
        return tuple(dict.fromkeys([*self.columns.table.primary_key, *self.known]))

    @cached_property
    def _added_sql(self) -> str:
        # SQLite takes an unknown name in quotes for a string, unless it is qualified.
        table = self.statement.target.rpartition(".")[2]
        return ", ".join(f"{table}.{self.sql_for((name,))}" for name in self._added)

    def run(self, call: Call, outbox: OutboxRow | None) -> Change | bool | None:
        statement, state = self.statement, call.state
        images = Images(self.levels, self._added, len(self.columns.table.primary_key))
        if self.moved:
            head, where, _ = statement.counts
            with state.untracked(), state.connection.cursor() as cursor:
                cursor.execute(
                    f"SELECT {self._added_sql} FROM {statement.target} "
                    f"WHERE {statement.where or 1}",
                    call.params[head : head + where],
                )
                for rows in _batches(cursor):
                    images.add(rows)
        before, images.checksum = images.checksum, 0

        def read(cursor: Any, replay: Replay) -> Change | None:
            width, count = len(cursor.description) - len(self._added), 0
            asked_for: list[Row] = []
            for rows in _batches(cursor):
                if not count and state.connection.vendor == "mysql":
                    first = rows[0][width]  # RETURNING takes the place of the generated id.
                    replay.lastrowid = first if isinstance(first, int) else 0
                count += len(rows)
                asked_for += rows if width else ()
                images.add([row[width:] for row in rows])
            replay.show(asked_for, width, count)
            if not count:
                return None
            change = images.as_change(self.whole)
            if self.moved and not statement.repeatable and images.checksum != before:
                # WHERE chose other rows the second time, so what they held before is unknown.
                return change.only(set(change.columns) - self.moved)
            return change

        returning = ", ".join(filter(None, [statement.returning, self._added_sql]))
        return call.run_as(f"{statement.body} RETURNING {returning}", call.params, read)


def _batches(cursor: Any) -> Iterator[Sequence[Row]]:
    while rows := cursor.fetchmany(1_000):
        yield rows
