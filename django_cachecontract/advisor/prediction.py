"""Works out how often each recorded query would have hit, in a cache that started empty.

A read misses if it is the first of its key, or if its result differs from the one before. That is
exact for a query that finds one row by a unique key. Any other query is also invalidated by writes
that leave its result alone, such as one to a row beyond its page. Those are estimated from the
number of writes to the columns that it reads, as if reads and writes came at random.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from .traffic import Key, RecordedShape, TableUse, Traffic, Writes

WritesByTable = dict[str, dict[str, Writes]]


@dataclass(frozen=True)
class Predicted:
    #: One process's view of the shape, for what all of them agree on.
    shape: RecordedShape
    reads: int
    seconds: float
    #: Misses that no cache could avoid, and all misses.
    first_reads: float
    misses: float
    views: Counter[str]

    @property
    def hits(self) -> float:
        return self.reads - self.misses

    @property
    def seconds_saved(self) -> float:
        return self.seconds * self.hits / self.reads


def all_writes(processes: Sequence[Traffic]) -> WritesByTable:
    found: WritesByTable = defaultdict(lambda: defaultdict(Writes))
    for traffic in processes:
        for table, by_columns in traffic.writes.items():
            for columns, writes in by_columns.items():
                found[table][columns].count += writes.count
                found[table][columns].seconds += writes.seconds
    return found


def predict(processes: Sequence[Traffic], *, shared: bool) -> list[Predicted]:
    """``shared`` says that processes share entries, as they do through Redis."""
    by_digest: defaultdict[int, list[RecordedShape]] = defaultdict(list)
    for traffic in processes:
        for digest, shape in traffic.shapes.items():
            by_digest[digest].append(shape)
    writes = all_writes(processes)
    return [_predict(seen, writes, shared) for seen in by_digest.values()]


def _predict(seen: list[RecordedShape], writes: WritesByTable, shared: bool) -> Predicted:
    shape, reads = seen[0], sum(each.reads for each in seen)
    thinning = max(each.thinning for each in seen)
    by_key: defaultdict[tuple[int, int], list[Key]] = defaultdict(list)
    for process, each in enumerate(seen):
        each.thin(thinning)
        for digest, key in each.keys.items():
            by_key[0 if shared else process, digest].append(key)

    groups = len(set().union(*(each.groups for each in seen))) or 1
    unseen = 0 if shape.unique_by else _writes_to(shape.tables[0], writes) / groups
    loads = 0.0
    for keys in by_key.values():
        changed = max(len(set().union(*(key.results for key in keys))), *(k.loads for k in keys))
        later = sum(key.reads for key in keys) - 1
        loads += max(changed, 1 + later * unseen / (later + unseen or 1))
    sampled = sum(key.reads for keys in by_key.values() for key in keys)
    # Where hardly a key repeats, the sample's own ratio is steadier than scaling it up.
    scale = reads / sampled if sampled and len(by_key) > 0.5 * sampled else 1 << thinning
    return Predicted(
        shape=shape,
        reads=reads,
        seconds=sum(each.seconds for each in seen),
        first_reads=min(reads, len(by_key) * scale) if sampled else reads,
        misses=min(reads, loads * scale) if sampled else reads,
        views=sum((Counter(each.views) for each in seen), Counter()),
    )


def _writes_to(use: TableUse, writes: WritesByTable) -> int:
    return sum(
        each.count
        for columns, each in writes.get(use.table, {}).items()
        if not columns or use.columns is None or {*columns.split()} & {*use.columns}
    )
