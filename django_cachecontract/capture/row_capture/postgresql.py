"""PostgreSQL locks, writes and records any number of rows in one statement::

    WITH cc_old AS (SELECT <watched columns> FROM t WHERE ... FOR NO KEY UPDATE),
         cc_new AS (UPDATE t SET ... WHERE ... RETURNING <watched columns>),
         cc_change AS (INSERT INTO <outbox> SELECT <both, as JSON> RETURNING payload)
    SELECT <what the caller asked for>, <the payload>

``cc_old`` is there only if a watched column may move. Both parts share one snapshot, so they find
the same rows, and no lock is held for longer than the plain statement holds it.
"""

from __future__ import annotations

from functools import cached_property
from typing import Any

from ...compat.connections import Replay
from ...planning.changes import Change
from ..call import Call
from . import base
from .base import Level, OutboxRow, RowCapture

#: With server-side binding a statement takes at most 65,535 parameters, and we repeat WHERE's.
_MAX_PARAMETERS = 65_000
#: An unknown column, a missing privilege, and a feature that a rule or an extension rules out.
_REFUSALS = {"42703", "42501", "0A000"}


class OneStatement(RowCapture):
    records_in_autocommit = records_in_transaction = True

    def unknowable(self) -> frozenset[str]:
        statement = self.statement
        too_long = sum(statement.counts) + statement.counts[1] > _MAX_PARAMETERS
        # Nothing keeps a primary key unique across a table's children.
        has_no_key = not statement.repeatable and self.columns.facts.children
        return self.columns.moved if too_long or has_no_key else frozenset()

    def is_our_fault(self, error: BaseException | None) -> bool:
        return getattr(error, "sqlstate", getattr(error, "pgcode", None)) in _REFUSALS

    def run(self, call: Call, outbox: OutboxRow | None) -> Change | bool | None:
        params = list(call.params)
        if self.moved:
            head, where, _ = self.statement.counts
            params[:0] = params[head : head + where]
            if not self.statement.repeatable:
                del params[where + head : where + head + where]
        write, payload, result = self._parts
        if outbox:
            change = f"{outbox.insert} SELECT {outbox.id}, {payload} RETURNING payload"
        else:
            change = f"SELECT {payload}"
        return call.run_as(f"{write}, cc_change AS ({change}) {result}", params, self._read)

    def _read(self, cursor: Any, replay: Replay) -> Change | None:
        rows = cursor.fetchall()
        if self.statement.returning:
            replay.show(rows, len(rows[0] if rows else cursor.description) - 2, len(rows))
        else:
            replay.show((), 0, rows[0][0])
        return Change.decode(rows[0][-1]) if replay.rowcount else None

    @cached_property
    def _parts(self) -> tuple[str, str, str]:
        statement = self.statement
        image = f"jsonb_build_array({self.sql_for(self.known)}) AS cc_row"
        old, body, images = "", statement.body, "cc_new"
        if self.moved:
            where, held = f"({statement.where or 'true'})", image
            if statement.repeatable:  # The count makes the locking come first.
                same_rows = f"{where} AND (SELECT count(*) FROM cc_old) >= 0"
            else:  # Asked twice, it might choose other rows.
                key = self.sql_for(self.columns.table.primary_key)
                held, same_rows = f"{image}, {key}", f"({key}) IN (SELECT {key} FROM cc_old)"
            old = (
                f"cc_old AS MATERIALIZED (SELECT {held} FROM {statement.target} "
                f"WHERE {where} FOR NO KEY UPDATE), "
            )
            body = f"{statement.head} WHERE {same_rows}"
            images = "(SELECT cc_row FROM cc_new UNION ALL SELECT cc_row FROM cc_old) cc_both"
        payload = "(SELECT payload FROM cc_change)"
        if statement.returning:
            image = f"{statement.returning}, {image}"
            result = f"SELECT *, CASE WHEN row_number() OVER () = 1 THEN {payload} END FROM cc_new"
        else:
            result = f"SELECT count(*), {payload} FROM cc_new"
        choices = [self._payload(level, images) for level in self.levels]
        return (
            f"WITH {old}cc_new AS ({body} RETURNING {image})",
            f"coalesce({', '.join(choices)}, {_literal(self.whole.encode())})::text AS payload "
            "WHERE EXISTS (SELECT FROM cc_new)",
            result,
        )

    def _payload(self, level: Level, images: str) -> str:
        """SQL for the payload at this level of detail, or for NULL if the rows don't fit."""
        rows = "cc_row"
        if level.limit == base.MAX_TENANTS:
            values = ", ".join(f"cc_row -> {self.known.index(name)}" for name in level.columns)
            rows = f"DISTINCT jsonb_build_array({values}) AS cc_row"
        return (
            f"(SELECT {_literal(level.payload)} || jsonb_build_object('rows', jsonb_agg(cc_row)) "
            f"FROM (SELECT {rows} FROM {images} LIMIT {level.limit + 1}) cc_rows "
            f"HAVING count(*) <= {level.limit} "
            f"AND sum(pg_column_size(cc_row)) <= {base.MAX_PAYLOAD})"
        )


def _literal(json: str) -> str:
    escaped = json.replace("\\", "\\\\").replace("'", "''").replace("%", "%%")
    return f"E'{escaped}'::jsonb"
