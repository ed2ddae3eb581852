"""MySQL has no RETURNING, so after an INSERT its rows are read back by primary key.

The keys are the statement's own parameters, or else the ids that it generated, which InnoDB keeps
consecutive for rows that a statement lists. Unless every row is found, the change is table-wide.
The read is a locking one, so that it starts no snapshot. It meets only the statement's own rows.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from django import db

from ...backends.connection_state import ConnectionState
from ...backends.databases.base import in_parts
from ...compat.connections import Replay
from ...planning.changes import Change
from ..call import Call
from .base import OutboxRow, RowCapture
from .images import Images, Row

_INSERT = re.compile(r"[^(]+\((`[^`]+`(?:, `[^`]+`)*)\) VALUES \((.*)\)", re.DOTALL)
#: How many parameters each of the values that Django writes takes.
_PARAMETERS = {"%s": 1, "_binary %s": 1, "DEFAULT": 0, "NULL": 0}


class ReadBack(RowCapture):
    def unknowable(self) -> frozenset[str]:
        return frozenset(self.columns.watched) if self._places is None else frozenset()

    def is_our_fault(self, error: BaseException | None) -> bool:
        return False  # The statement runs as it is.

    @cached_property
    def _places(self) -> list[list[int]] | None:
        """Which parameters are each row's primary key. Empty if generated, None if unknown."""
        statement, table = self.statement, self.columns.table
        parts = _INSERT.fullmatch(statement.head)
        # An upsert, or a trigger, may write a row that has another key.
        if not parts or statement.assigned or self.columns.facts.has_triggers:
            return None
        names = parts[1].lower().replace("`", "").split(", ")
        if not set(table.primary_key) <= set(names):
            is_generated = table.model._meta.auto_field and "LAST_INSERT_ID" not in parts[2].upper()
            return [] if is_generated else None
        places, count = [], 0
        for row in parts[2].split("), ("):
            values, found = row.split(", "), {}
            if len(values) != len(names) or not _PARAMETERS.keys() >= set(values):
                return None
            for name, value in zip(names, values, strict=True):
                found[name], count = count if _PARAMETERS[value] else -1, count + _PARAMETERS[value]
            places.append([found[name] for name in table.primary_key])
        return None if any(-1 in each for each in places) else places

    def run(self, call: Call, outbox: OutboxRow | None) -> Change | bool | None:
        count = first_id = 0

        def note(cursor: Any, replay: Replay) -> Change | None:
            nonlocal count, first_id
            count, first_id = cursor.rowcount, cursor.lastrowid
            replay.rowcount = count
            return self.whole if count else None

        outcome = call.run_as(call.sql, call.params, note)
        if outcome and count == self.statement.listed_rows and (self._places or first_id):
            with suppress(db.Error):  # A role may be allowed to insert, and not to read.
                keys = [[call.params[at] for at in places] for places in self._places or ()]
                rows = self._read(call.state, keys or _generated(call.state, first_id, count))
                if len(rows) == count:
                    images = Images(self.levels, self.known)
                    images.add(rows)
                    return images.as_change(self.whole)
        return outcome

    def _read(self, state: ConnectionState, keys: Sequence[Row]) -> list[Row]:
        key = self.columns.table.primary_key
        select = (
            f"SELECT {self.sql_for(self.known)} FROM {self.statement.target} FORCE INDEX (PRIMARY) "
            f"WHERE ({self.sql_for(key)}) IN "
        )
        one, rows = f"({', '.join(['%s'] * len(key))})", []
        for part in in_parts(keys):
            listed, values = ", ".join([one] * len(part)), [v for each in part for v in each]
            rows += state.query(f"{select}({listed}) FOR SHARE", values)
        return rows


def _generated(state: ConnectionState, first: int, count: int) -> list[Row]:
    [(step,)] = state.query("SELECT @@auto_increment_increment") if count > 1 else [(1,)]
    return [(first + step * number,) for number in range(count)]
