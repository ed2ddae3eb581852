"""What one process saw during a recording. As JSON, it is a ``RecordingPart``.

It holds counts, times and the names of code. A query's parameters and its result appear only as
short digests, keyed with ``SECRET_KEY``, which say whether two were the same and nothing else.
"""

from __future__ import annotations

import msgspec


class Key(msgspec.Struct, array_like=True):
    """One shape with one set of parameters."""

    reads: int = 0
    #: How many of those found another result than the process's read before, or none before.
    loads: int = 0
    #: Digests of the first few results, so that processes that saw the same one count it once.
    results: set[int] = set()


class TableUse(msgspec.Struct, array_like=True):
    model: str
    table: str
    #: None means all of them.
    columns: list[str] | None


class RecordedShape(msgspec.Struct):
    """The runs of one SQL text, whatever its parameters."""

    #: The first is the model that the query is on.
    tables: list[TableUse]
    #: Why it can't be cached, if it can't.
    refusal: str = ""
    #: The unique fields that it finds one row by, if it does.
    unique_by: list[str] = []
    #: Whether it is a plain lookup of one instance by those, which a ``CachedRow`` could replace.
    is_lookup: bool = False
    reads: int = 0
    seconds: float = 0
    #: ``keys`` is a sample: those whose digest ends in this many zero bits.
    thinning: int = 0
    keys: dict[int, Key] = {}
    #: Digests of the foreign keys' values that it filters by. A write reaches one such group.
    groups: set[int] = set()
    views: dict[str, int] = {}

    def thin(self, thinning: int) -> None:
        self.thinning = thinning
        self.keys = {d: key for d, key in self.keys.items() if d % (1 << thinning) == 0}


class Writes(msgspec.Struct, array_like=True):
    count: int = 0
    seconds: float = 0


class Loop(msgspec.Struct):
    """One line that ran the same query for row after row: an N+1."""

    place: str
    model: str
    fix: str
    view: str
    requests: int = 0
    queries: int = 0


class Traffic(msgspec.Struct):
    shapes: dict[int, RecordedShape] = {}
    #: By table, and then by the columns that were set, joined with spaces. Empty for whole rows.
    writes: dict[str, dict[str, Writes]] = {}
    loops: dict[str, Loop] = {}
    #: Reads that caching leaves alone, such as those of a POST.
    other_reads: int = 0
    #: Reads whose shape there was no room for.
    dropped_reads: int = 0
