"""On MariaDB and MySQL, an UPDATE or a DELETE notes its own rows in session variables.

They have no UPDATE ... RETURNING, and a locking read beforehand would take other locks than the
statement does, in another order. So the statement gets a condition that is always true, and that
notes the row as it was. If a watched column moves, one more assignment leaves that column as it is
and notes the row again: assignments run from left to right, so it sees the new values::

    UPDATE t SET ..., a = IF(<note the row>, a, a) WHERE (...) AND <note the row>

A row may be noted and then not written, which only invalidates more. On MariaDB, all the steps
travel as one compound statement, so no lock waits for the network.
"""

from __future__ import annotations

from functools import cached_property
from typing import Any

from ...compat.connections import Connection, Replay
from ...planning.changes import Change
from ..call import Call
from . import base
from .base import Columns, Level, OutboxRow, RowCapture

#: Errors from before any row is written: an unknown column, syntax, a column's privileges, mixed
#: collations, and two assignments to one column under SIMULTANEOUS_ASSIGNMENT.
_REFUSALS = {1054, 1064, 1143, 1267, 4140}
_EMPTY = "_utf8mb4'' COLLATE utf8mb4_bin"


class SessionVariables(RowCapture):
    def __init__(self, columns: Columns, connection: Connection) -> None:
        super().__init__(columns, connection)
        statement = self.statement
        # A compound statement would lose the statement's own rows, and its cursor.lastrowid.
        has_result = statement.returning or "LAST_INSERT_ID" in statement.head.upper()
        self._is_compound = getattr(connection, "mysql_is_mariadb", False) and not has_result
        # In a transaction, a failure of the INSERT couldn't be told from one of the statement.
        self.records_in_autocommit = self._is_compound

    def unknowable(self) -> frozenset[str]:
        columns = self.columns
        # With a subquery it may become a join, whose assignments run in no fixed order.
        if columns.facts.has_triggers or "SELECT" in self.statement.where.upper():
            return columns.moved
        return columns.moved.difference(self.statement.assigned)

    def is_our_fault(self, error: BaseException | None) -> bool:
        return error is not None and bool(error.args) and error.args[0] in _REFUSALS

    def run(self, call: Call, outbox: OutboxRow | None) -> Change | bool | None:
        reset, write, payload = self._parts
        if not self._is_compound:
            call.state.execute(reset)
            written = call.run_as(write, call.params, self._read_own_result)
            return written and self.decode(call.state.query(f"SELECT {payload}")[0][0])
        steps = f"{write}; SET @cc_written = ROW_COUNT(), @cc_payload = {payload}"
        if outbox:
            record = f"{outbox.insert} VALUES ({outbox.id}, @cc_payload)"
            steps = f"START TRANSACTION; {steps}; IF @cc_written THEN {record}; END IF; COMMIT"
        return call.run_as(
            f"BEGIN NOT ATOMIC {reset}; {steps}; SELECT CONCAT(@cc_written, ' ', @cc_payload); END",
            call.params,
            self._read_compound,
            commits=bool(outbox),
        )

    def _read_own_result(self, cursor: Any, replay: Replay) -> Change | None:
        replay.show(cursor.fetchall(), len(cursor.description or ()), cursor.rowcount)
        return self.whole if cursor.rowcount else None

    def _read_compound(self, cursor: Any, replay: Replay) -> Change | None:
        # One column, because describing a second costs the driver more than this does.
        count, payload = cursor.fetchone()[0].split(" ", 1)
        cursor.nextset()
        replay.rowcount = int(count)
        return self.decode(payload) if replay.rowcount else None

    @cached_property
    def _parts(self) -> tuple[str, str, str]:
        statement, levels = self.statement, list(enumerate(self.levels))
        # No part is negative, so the sum is never 0.
        note = f"(1 + {' + '.join(self._note(n, level) for n, level in levels)})"
        write = statement.head
        if self.moved:
            column = self.sql_for((min(self.moved),))
            write += f", {column} = IF({note}, {column}, {column})"
        write += f" WHERE ({statement.where or 'TRUE'}) AND COALESCE({note}, 1)"
        if statement.returning:
            write += f" RETURNING {statement.returning}"
        choices = " ".join(
            f"WHEN {self._fits(n, level)} AND @cc_count{n} "
            f"THEN CONCAT({start}, SUBSTRING(@cc_rows{n}, 2), {end})"
            for n, level in levels
            for start, end in [map(_literal, self.payload_around_rows(level))]
        )
        return (
            "SET " + ", ".join(f"@cc_count{n} = 0, @cc_rows{n} = {_EMPTY}" for n, _ in levels),
            write,
            f"CASE {choices} ELSE {_literal(self.whole.encode())} END",
        )

    def _note(self, n: int, level: Level) -> str:
        """SQL that adds the row's values to a list, until the list is too long to be used."""
        facts = self.columns.facts.columns
        # Leading zeros wouldn't be JSON.
        values = (
            self.sql_for((c,)) + " + 0" * ("zerofill" in facts[c].type) for c in level.columns
        )
        row = f"CONVERT(JSON_ARRAY({', '.join(values)}) USING utf8mb4) COLLATE utf8mb4_bin"
        wanted = self._fits(n, level)
        if level.is_by_tenant:
            wanted += f" AND NOT LOCATE({row}, @cc_rows{n})"
        add = f"LENGTH(@cc_rows{n} := CONCAT(',', {row}, @cc_rows{n}))"
        return f"IF({wanted}, {add} + (@cc_count{n} := @cc_count{n} + 1), 0)"

    def _fits(self, n: int, level: Level) -> str:
        return f"@cc_count{n} <= {level.limit} AND LENGTH(@cc_rows{n}) <= {base.MAX_PAYLOAD}"


def _literal(text: str) -> str:
    return f"_utf8mb4 X'{text.encode().hex()}'"
