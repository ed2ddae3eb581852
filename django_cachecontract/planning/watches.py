"""The ways in which a table is depended on, and so what its writers must report."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

import msgspec

from .dependency_keys import DependencyKey, Value, digest_of


class Watch(msgspec.Struct, frozen=True, dict=True, cache_hash=True):
    """A way of depending on a table: on the rows with given values in ``columns``."""

    table: str
    #: The tenant's column comes first. With none, the watch depends on every row.
    columns: tuple[str, ...]
    #: The columns whose values matter. None means all of them.
    reads: tuple[str, ...] | None = None

    @cached_property
    def id(self) -> str:
        return digest_of(self.table, *self.columns, None, *(self.reads or "*")).hex()

    def key(self, values: Sequence[Value] = ()) -> DependencyKey:
        return digest_of(self.id, *values)

    def affected_by(self, changed: Iterable[str] | None) -> bool:
        return changed is None or self.reads is None or any(c in self.reads for c in changed)


Watches = Mapping[str, frozenset[Watch]]


def by_table(watches: Iterable[Watch]) -> dict[str, frozenset[Watch]]:
    tables: dict[str, frozenset[Watch]] = {}
    for watch in watches:
        tables[watch.table] = tables.get(watch.table, frozenset()) | {watch}
    return tables
