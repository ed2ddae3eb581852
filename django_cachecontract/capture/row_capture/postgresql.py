"""PostgreSQL locks, writes and records any number of rows in one statement::

    WITH cc_old AS (SELECT <watched columns> FROM t WHERE ... FOR NO KEY UPDATE),
         cc_new AS (UPDATE t SET ... WHERE ... RETURNING <watched columns>),
         cc_change AS (INSERT INTO <outbox> SELECT <both, as JSON> RETURNING payload)
    SELECT <what the caller asked for>, <the payload>

``cc_old`` is there only if a watched column may move. Both parts share one snapshot, so they find
the same rows, and no lock is held for longer than the plain statement holds it.

Planning all that costs more than writing a row. So a statement that can't reach two rows, such as
``save()``, gets a shorter form: nothing is gathered, and the UPDATE reads old values in its FROM.
"""

from __future__ import annotations

from functools import cached_property
from typing import Any, NamedTuple

from ...compat.connections import Replay
from ...planning.changes import Change
from ..call import Call
from . import base
from .base import Level, OutboxRow, RowCapture

#: With server-side binding a statement takes at most 65,535 parameters, and we repeat WHERE's.
_MAX_PARAMETERS = 65_000
#: An unknown column, a missing privilege, and a feature that a rule or an extension rules out.
_REFUSALS = {"42703", "42501", "0A000"}


class _Form(NamedTuple):
    #: The WITH clause, up to the end of ``cc_new``.
    write: str
    #: What follows SELECT, to give the payload, or no row if none was written.
    payload: str
    #: How many columns ``cc_new`` has after the caller's.
    width: int
    #: Follows the payload in the result: how many rows were written.
    count_sql: str = "(SELECT count(*) FROM cc_new)"
    #: The statement's parameters, in the order that ``write`` takes them.
    parameters: tuple[slice, ...] = (slice(None),)


class OneStatement(RowCapture):
    records_in_autocommit = records_in_transaction = True

    def unknowable(self) -> frozenset[str]:
        statement = self.statement
        too_long = sum(statement.counts) + statement.counts[1] > _MAX_PARAMETERS
        # Nothing keeps a primary key unique across a table's children.
        has_no_key = not statement.repeatable and self.columns.facts.children
        return self.columns.moved if too_long or has_no_key else frozenset()

    def is_our_fault(self, error: BaseException | None) -> bool:
        if getattr(getattr(error, "diag", None), "table_name", None) == "cachecontract_outbox":
            return True  # A unique index has just been dropped, and the short form met two rows.
        return getattr(error, "sqlstate", getattr(error, "pgcode", None)) in _REFUSALS

    def run(self, call: Call, outbox: OutboxRow | None) -> Change | bool | None:
        write, payload, _, count, parts = self._form
        params: list[Any] = []
        for part in parts:
            params += call.params[part]
        if outbox:
            params.append(outbox.id)
            record = f"{outbox.insert} SELECT %s, {payload} RETURNING payload"
        else:
            record = f"SELECT {payload}"
        if self.statement.returning:
            first = "CASE WHEN row_number() OVER () = 1 THEN (SELECT payload FROM cc_change) END"
            sql = f"{write}, cc_change AS ({record}) SELECT *, {first} FROM cc_new"
        elif outbox:
            sql = f"{write} {record}, {count}"
        else:
            sql = f"{write} SELECT payload, {count} FROM ({record}) cc_change"
        return call.run_as(sql, params, self._read)

    def _read(self, cursor: Any, replay: Replay) -> Change | None:
        rows = cursor.fetchall()
        if self.statement.returning:
            width = len(rows[0] if rows else cursor.description) - self._form.width - 1
            replay.show(rows, width, len(rows))
        else:
            replay.rowcount = rows[0][1] if rows else 0
        verb = "INSERT 0" if self.statement.verb == "INSERT" else self.statement.verb
        replay.statusmessage = f"{verb} {replay.rowcount}"
        return self.decode(rows[0][-1 if self.statement.returning else 0]) if rows else None

    @cached_property
    def _form(self) -> _Form:
        statement = self.statement
        # The database may not enforce a key that the model declares.
        is_enforced = any(map(statement.pinned.issuperset, self.columns.facts.unique_keys))
        # A function among the VALUES may return a set of rows.
        lists_one = statement.listed_rows == 1 and statement.head.count("(") == 2
        is_short = self.columns.is_one_row and (is_enforced or lists_one)
        if is_short and (statement.repeatable or not self.moved):
            return self._for_one_row()
        return self._for_any_rows()

    def _for_one_row(self) -> _Form:
        statement, row = self.statement, f"json_build_array({self.sql_for(self.known)})"
        payload = f"{self._payload(self.levels[0], 'cc_rows')} FROM cc_new"
        if not self.moved:
            write = self._new(statement.body, f"{row}::text cc_rows")
            return _Form(f"WITH {write}", payload, 1, "1")
        old = f"(SELECT {row} cc_old {self._locking()}) cc_locked"
        body = f"{statement.head} FROM {old} WHERE {statement.where}"
        write = self._new(body, f"concat({row}, ',', cc_old) cc_rows")
        head, where, _ = statement.counts
        return _Form(f"WITH {write}", payload, 1, "1", (slice(head + where), slice(head, None)))

    def _for_any_rows(self) -> _Form:
        statement, width = self.statement, len(self.known)
        image = ", ".join(f"{self.sql_for((c,))} AS {self._aliases((c,))}" for c in self.known)
        if not self.moved:
            payload = self._first_that_fits(self.levels, "cc_new")
            return _Form(f"WITH {self._new(statement.body, image)}", payload, width)
        head, where, _ = statement.counts
        parameters = [slice(head, head + where), slice(None)]
        if statement.repeatable:  # The count makes the locking come first.
            held = image
            same_rows = f"({statement.where or 'true'}) AND (SELECT count(*) FROM cc_old) >= 0"
        else:  # Asked twice, it might choose other rows.
            key = self.sql_for(self.columns.table.primary_key)
            held, same_rows = f"{image}, {key}", f"({key}) IN (SELECT {key} FROM cc_old)"
            parameters[1:] = slice(head), slice(head + where, None)
        old = f"cc_old AS MATERIALIZED (SELECT {held} {self._locking()})"
        new = self._new(f"{statement.head} WHERE {same_rows}", image)
        names = self._aliases(self.known)
        both = f"(SELECT {names} FROM cc_new UNION ALL SELECT {names} FROM cc_old) cc_both"
        payload = self._first_that_fits(self.levels, both)
        return _Form(f"WITH {old}, {new}", payload, width, parameters=tuple(parameters))

    def _locking(self) -> str:
        statement = self.statement
        return f"FROM {statement.target} WHERE {statement.where or 'true'} FOR NO KEY UPDATE"

    def _new(self, body: str, image: str) -> str:
        returned = ", ".join(filter(None, [self.statement.returning, image]))
        return f"cc_new AS ({body} RETURNING {returned})"

    def _first_that_fits(self, levels: list[Level], images: str) -> str:
        level, *wider = levels
        names, distinct = self._aliases(level.columns), "DISTINCT " * level.is_by_tenant
        payload = self._payload(
            level,
            f"string_agg(json_build_array({names})::text, ',')",
            f" AND count(*) <= {level.limit}",
            f"(SELECT {self._first_that_fits(wider, images)})" if wider else "",
        )
        rows = f"(SELECT {distinct}{names} FROM {images} LIMIT {level.limit + 1}) cc_rows"
        return f"{payload} FROM {rows} HAVING count(*) > 0"

    def _payload(self, level: Level, rows: str, and_fits: str = "", otherwise: str = "") -> str:
        start, end = map(_literal, self.payload_around_rows(level))
        otherwise = otherwise or _literal(self.whole.encode())
        return (
            f"CASE WHEN length({rows}) <= {base.MAX_PAYLOAD}{and_fits} "
            f"THEN concat({start}, {rows}, {end}) ELSE {otherwise} END AS payload"
        )

    def _aliases(self, names: tuple[str, ...]) -> str:
        return ", ".join(f"cc_{self.known.index(name)}" for name in names)


def _literal(text: str) -> str:
    return "E'{}'".format(text.replace("\\", "\\\\").replace("'", "''").replace("%", "%%"))
