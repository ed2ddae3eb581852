"""Makes a change from rows that were read in Python, where the database can't make it."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import date
from typing import Any
from uuid import UUID

from msgspec.structs import replace

from ...planning.changes import Change
from . import base
from .base import Level

Row = Sequence[Any]


class Images:
    """The distinct values at each level of detail that they still fit, in bounded memory."""

    def __init__(self, levels: list[Level], columns: tuple[str, ...], key_width: int = 0) -> None:
        self._columns, self._key_width = columns, key_width
        self._found: dict[Level, dict[tuple[Any, ...], None]] = {level: {} for level in levels}
        #: The same for any two sets of the same primary keys.
        self.checksum = 0

    def add(self, rows: Sequence[Row]) -> None:
        self.checksum += sum(hash(tuple(row[: self._key_width])) for row in rows)
        for level, found in list(self._found.items()):
            places = [self._columns.index(name) for name in level.columns]
            found.update({tuple([row[place] for place in places]): None for row in rows})
            if len(found) > level.limit:
                del self._found[level]

    def as_change(self, whole: Change) -> Change:
        for level, found in self._found.items():
            rows = [[str(v) if type(v) in (date, UUID) else v for v in row] for row in found]
            # This also drops the floats that SQLite's RETURNING may make of integers.
            change = replace(whole, columns=level.columns, rows=tuple(map(tuple, rows))).exact()
            if len(change.encode()) <= base.MAX_PAYLOAD:
                return change
        return whole
