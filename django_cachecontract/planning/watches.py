"""The ways in which a table is depended on, and so what its writers must report.

A watch names rows by their values in some columns. An entry holds ``keys_read()``, a write sends
``keys_written()``, and the two share a key whenever the write can matter to the entry.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cached_property

import msgspec
from django.db.models import Model

from ..contracts.keys import AnyField
from .dependency_keys import DependencyKey, Value, digest_of, digests_of
from .tables import column_name, generic_id_fields, table_name, unique_keys

#: Comes first in the ``reads`` of a watch whose entries each say which columns they read. A release
#: that doesn't know it takes it for a column, and sends the plain key, which every entry holds.
BY_COLUMN = "*by column*"
#: Stands for whichever column, in the keys of such a watch.
_ANY_COLUMN = "*"
#: Sparing an entry takes a key for each row and column. Past these sizes it isn't worth them.
MAX_COLUMNS_WRITTEN = 6
MAX_COLUMN_KEYS = 100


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

    @cached_property
    def by_column(self) -> bool:
        return self.reads is not None and BY_COLUMN in self.reads

    def key(self, values: Sequence[Value] = ()) -> DependencyKey:
        return digest_of(self.id, *values)

    def affected_by(self, changed: Iterable[str] | None) -> bool:
        return changed is None or self.reads is None or any(c in self.reads for c in changed)

    def covers(self, columns: Iterable[str]) -> bool:
        """Whether it hears of every change to these columns."""
        return self.reads is None or set(columns).issubset(self.reads)

    def keys_read(
        self, rows: Collection[Sequence[Value]], columns: Collection[str] | None = None
    ) -> list[DependencyKey]:
        """The keys of an entry that read ``columns`` of the rows with these values."""
        keys = [self.key(values) for values in rows]
        # A writer that doesn't know all of a row's values sends the first one, or none.
        if self.columns:
            keys.append(self.key())
        if len(self.columns) > 1:
            keys += map(self.key, {(values[0],) for values in rows})
        if self.by_column:
            if columns is None or len(columns) * len(rows) > MAX_COLUMN_KEYS:
                columns = [_ANY_COLUMN]
            keys += [self.key((*values, column)) for values in rows for column in columns]
        return keys

    def keys_written(
        self, rows: Collection[Sequence[Value]], changed: Collection[str] | None
    ) -> list[DependencyKey]:
        """The keys of a write to the rows with these values, or these first values.

        ``changed`` holds the columns that an UPDATE set, and is None for any other statement.
        """
        if (
            self.by_column
            and changed is not None
            and len(changed) <= MAX_COLUMNS_WRITTEN
            and len(changed) * len(rows) <= MAX_COLUMN_KEYS
            and all(len(values) == len(self.columns) for values in rows)
        ):
            columns = [_ANY_COLUMN, *changed]
            rows = [(*values, column) for values in rows for column in columns]
        return digests_of(self.id, rows)


Watches = Mapping[str, frozenset[Watch]]


def by_table(watches: Iterable[Watch]) -> dict[str, frozenset[Watch]]:
    tables: dict[str, set[Watch]] = {}
    for watch in watches:
        tables.setdefault(watch.table, set()).add(watch)
    return {table: frozenset(found) for table, found in tables.items()}


def watches_of(
    model: type[Model],
    one_spelling: Callable[[AnyField], bool],
    tenant_field: AnyField | None = None,
) -> frozenset[Watch]:
    """The watches that serve any query of the model's own table, so that none lists its own."""
    model = model._meta.concrete_model or model
    fields = model._meta.local_concrete_fields
    references = [field for field in fields if field.is_relation or field is tenant_field]
    keys = [(), *unique_keys(model), *((f,) for f in [*references, *generic_id_fields(model)])]
    table, reads = table_name(model._meta.db_table), (BY_COLUMN, *sorted(map(column_name, fields)))
    return frozenset(
        Watch(
            table, tuple(map(column_name, sorted(key, key=lambda f: f is not tenant_field))), reads
        )
        for key in keys
        if all(one_spelling(field) and not field.generated for field in key)
    )
