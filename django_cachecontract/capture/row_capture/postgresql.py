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

import msgspec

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
        write, payload, rows = self._parts
        if outbox:
            params.append(outbox.id)
            record = f"{outbox.insert} SELECT %s, {payload} RETURNING payload"
        else:  # As text, which the driver leaves alone.
            record = f"SELECT payload::text FROM (SELECT {payload}) cc_payload"
        count = "(SELECT count(*) FROM cc_new)"
        if outbox and not rows:
            return call.run_as(f"{write} {record}, {count}", params, self._read)
        result = rows or f"SELECT payload, {count} FROM cc_change"
        return call.run_as(f"{write}, cc_change AS ({record}) {result}", params, self._read)

    def _read(self, cursor: Any, replay: Replay) -> Change | None:
        rows = cursor.fetchall()
        if self.statement.returning:
            width = len(rows[0] if rows else cursor.description) - len(self.known) - 1
            replay.show(rows, width, len(rows))
        else:
            replay.show((), 0, rows[0][1] if rows else 0)
        verb = "INSERT 0" if self.statement.verb == "INSERT" else self.statement.verb
        replay.statusmessage = f"{verb} {replay.rowcount}"
        return Change.decode(rows[0][-1 if self.statement.returning else 0]) if rows else None

    @cached_property
    def _parts(self) -> tuple[str, str, str]:
        """The write, the query for the payload, and the query for the caller's rows, if any."""
        statement = self.statement
        image = ", ".join(f"{self.sql_for((c,))} AS {self._aliases((c,))}" for c in self.known)
        old, body, images, rows = "", statement.body, "cc_new", ""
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
            body, names = f"{statement.head} WHERE {same_rows}", self._aliases(self.known)
            images = f"(SELECT {names} FROM cc_new UNION ALL SELECT {names} FROM cc_old) cc_both"
        if statement.returning:
            image = f"{statement.returning}, {image}"
            first = "CASE WHEN row_number() OVER () = 1 THEN (SELECT payload FROM cc_change) END"
            rows = f"SELECT *, {first} FROM cc_new"
        write = f"WITH {old}cc_new AS ({body} RETURNING {image})"
        return write, self._payload(self.levels, images), rows

    def _payload(self, levels: list[Level], images: str) -> str:
        """What follows SELECT, to give the payload at the first level that fits, or no row."""
        level, *wider = levels
        otherwise = f"(SELECT {self._payload(wider, images)})" if wider else _literal(self.whole)
        names = self._aliases(level.columns)
        if not self.columns.is_one_row:
            distinct = "DISTINCT " * level.is_by_tenant
            images = f"(SELECT {distinct}{names} FROM {images} LIMIT {level.limit + 1}) cc_rows"
        rows = f"json_agg(json_build_array({names}))"
        fields = self.payload_without_rows(level).items()
        head = ", ".join(f"'{name}', {_literal(value)}" for name, value in fields)
        return (
            f"CASE WHEN count(*) <= {level.limit} AND length({rows}::text) <= {base.MAX_PAYLOAD} "
            f"THEN json_build_object({head}, 'rows', {rows}) ELSE {otherwise} END AS payload "
            f"FROM {images} HAVING count(*) > 0"
        )

    def _aliases(self, names: tuple[str, ...]) -> str:
        return ", ".join(f"cc_{self.known.index(name)}" for name in names)


def _literal(value: object) -> str:
    """As JSON."""
    text = msgspec.json.encode(value).decode()
    return "E'{}'::json".format(text.replace("\\", "\\\\").replace("'", "''").replace("%", "%%"))
