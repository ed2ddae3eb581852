"""This process's running counts for each shape of query. They hold no parameter values."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from hashlib import blake2b

from ..conf import on_reset

MAX_RECORDS, MAX_VIEWS, MAX_TEXT = 1_000, 1_000, 4_000
#: Stands for the shapes of one contract that came after the limit was reached.
OTHERS = "(other shapes)"
# Quoted names are matched only so that what is inside them is left alone.
_VALUE = re.compile(r""""[^"]*"|`[^`]*`|('(?:[^'\\]|\\.|'')*'|%s|(?<![\w.])\d+(?:\.\d+)?)""")
_LIST = re.compile(r"\?(?:, \?)+")
_LISTS = re.compile(r"\(\?(?:, …)?\)(?:, \(\?(?:, …)?\))+")


@dataclass(slots=True, eq=False)
class ShapeRecord:
    id: str
    #: The label of the contract that it is counted under.
    contract: str
    text: str
    tables: tuple[str, ...]
    hits: int = 0
    misses: int = 0
    #: Reads that went to the database and weren't kept, by reason.
    uncached: Counter[str] = field(default_factory=Counter)
    #: Misses that followed a write, by the table that was written.
    invalidated_by: Counter[str] = field(default_factory=Counter)


_records: dict[tuple[str, str], ShapeRecord] = {}
#: The tables that each view has been seen to write during a GET or a HEAD request.
tables_by_view: dict[str, set[str]] = {}
#: All of those tables together.
written_by_views: set[str] = set()


def shape_text(sql: str) -> str:
    """The SQL without its values, and the same however long its lists are."""
    text = _VALUE.sub(lambda found: "?" if found[1] else found[0], sql)
    return _LISTS.sub("(?), …", _LIST.sub("?, …", text)).replace("IN (?)", "IN (?, …)")


def record_for(contract: str, sql: str, tables: Iterable[str]) -> ShapeRecord:
    text = shape_text(sql)
    key = (contract, blake2b(ascii((contract, text)).encode(), digest_size=8).hexdigest())
    if key not in _records and len(_records) >= MAX_RECORDS and sql != OTHERS:
        return record_for(contract, OTHERS, ())
    if len(text) > MAX_TEXT:  # Conditions come last, and say more than the list of columns.
        text = f"{text[: MAX_TEXT // 4]} … {text[-MAX_TEXT // 2 :]}"
    return _records.setdefault(key, ShapeRecord(key[1], contract, text, tuple(sorted(tables))))


def snapshot() -> list[ShapeRecord]:
    return list(_records.values())


def note_view_write(view: str, table: str) -> None:
    # Past the limit, the table counts as written by every view that isn't listed.
    known = view in tables_by_view or len(tables_by_view) < MAX_VIEWS
    tables_by_view.setdefault(view if known else OTHERS, set()).add(table)
    written_by_views.add(table)


def tables_written_by(view: str) -> set[str]:
    return tables_by_view.get(view) or tables_by_view.get(OTHERS) or set()


def writing_views() -> dict[str, set[str]]:
    return {view: set(tables) for view, tables in list(tables_by_view.items())}


@on_reset
def _forget() -> None:
    _records.clear()
    tables_by_view.clear()
    written_by_views.clear()
