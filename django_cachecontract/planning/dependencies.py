"""Works out, from a contract's compiled query, which rows an entry depends on.

Each table in the query gets a watch on the columns that the tenant and the key pin down. A joined
table can often be narrowed further, by the values that lead to it, once the load has shown them.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from django.db.models import Model

from ..compat.connections import Connection
from ..compat.queries import Column, Compiled, Join
from ..contracts.contract import Contract, TenantField
from ..contracts.model_contract import ModelContract
from .dependency_keys import canonical
from .tables import has_one_spelling, table_name, tables_read
from .watches import Watch


@dataclass(frozen=True)
class Pinned:
    """A watch whose values are the load's own parameters: the tenant, then the key."""

    watch: Watch
    parameters: tuple[int, ...]

    def exact_key(self, parameters: Sequence[object]) -> bytes:
        return self.watch.key([canonical(parameters[index]) for index in self.parameters])

    def names(self, parameters: Sequence[object]) -> list[bytes]:
        """A writer invalidates the narrowest of these that it can: see ``affected_names``."""
        values = [canonical(parameters[index]) for index in self.parameters]
        return [self.watch.key(values[:n]) for n in sorted({0, min(1, len(values)), len(values)})]


@dataclass(frozen=True)
class Linked:
    """A joined table, watched by the values of the column that leads to it."""

    watch: Watch
    source: Column
    #: Where ``source`` is in a result row, if it is selected.
    place: int | None
    only_selected: bool
    #: For when those values are unknown, or too many.
    fallback: Pinned


class Dependencies:
    def __init__(self, contract: Contract, connection: Connection) -> None:
        self._connection = connection
        self.pinned: list[Pinned] = []
        self.linked: list[Linked] = []
        #: How many times the contract's own query reads each table.
        self.tables: Counter[str] = Counter()
        #: Tables that a loader may read as it likes.
        self.declared: set[str] = set()
        for model, tenant_field in _with_implied_tables(contract):
            self._add_declared(model, tenant_field)

    @property
    def watches(self) -> frozenset[Watch]:
        found = [pinned.watch for pinned in self.pinned]
        for link in self.linked:
            found += [link.watch, link.fallback.watch]
        return frozenset(found)

    def _add_declared(self, model: type[Model], key: TenantField | None) -> None:
        table = table_name(model._meta.db_table)
        self.declared.add(table)
        pinned = Pinned(Watch(table, ()), ())
        in_table = key in model._meta.local_concrete_fields
        if (
            key
            and in_table
            and key.target_field.primary_key
            and has_one_spelling(key, self._connection)
        ):
            pinned = Pinned(Watch(table, (str(key.column).lower(),)), (0,))
        self.pinned.append(pinned)

    def add_query(
        self, contract: ModelContract, query: Compiled, given: Sequence[Column | None]
    ) -> None:
        """``given`` holds the column that each parameter is compared with."""
        joins = query.joins()
        pins: dict[Column, int] = {}
        for index, column in enumerate(given):
            if column and self._exact(column):
                pins.setdefault(column, index)
        # A join passes a pinned value on. Two sweeps carry it up to the first table and back down.
        pairs = [pair for join in joins for pair in join.on if all(map(self._exact, pair))]
        for ours, theirs in reversed(pairs):
            if theirs in pins:
                pins.setdefault(ours, pins[theirs])
        for ours, theirs in pairs:
            if ours in pins:
                pins.setdefault(theirs, pins[ours])

        # The aliases that the tenant and the key are reached through.
        on_the_way = {column.alias for column in given if column}
        for join in reversed(joins):
            if join.alias in on_the_way:
                on_the_way.update(ours.alias for ours, _ in join.on)

        for join in joins:
            table = table_name(join.model._meta.db_table)
            own = sorted(
                (i, column.name) for column, i in pins.items() if column.alias == join.alias
            )
            reads = None if contract.loader else _columns_read(join, query)
            watch = Watch(table, tuple(name for _, name in own), reads)
            pinned = Pinned(watch, tuple(index for index, _ in own))
            # A probe finds the rows that lead to this tenant and key, not those that will.
            can_link = bool(own) or join.alias not in on_the_way
            if can_link and len(join.on) == 1 and join.on[0] in pairs and join.on[0][1] not in pins:
                ours, theirs = join.on[0]
                link = Watch(table, (theirs.name,), reads)
                place = None if contract.loader else query.place_of(ours)
                self.linked.append(Linked(link, ours, place, join.only_selected, pinned))
            else:
                self.pinned.append(pinned)

        # What the joins don't account for is read by a subquery, or by raw SQL.
        self.tables = tables_read(query.sql.text)
        joined = Counter(table_name(join.model._meta.db_table) for join in joins)
        self.pinned += [Pinned(Watch(table, ()), ()) for table in self.tables - joined]

    def _exact(self, column: Column) -> bool:
        return has_one_spelling(column.field, self._connection)


def _columns_read(join: Join, query: Compiled) -> tuple[str, ...] | None:
    """The table's columns that the SQL may mention, or None for all of them."""
    fields = join.model._meta.local_concrete_fields
    text = query.sql.text.lower()
    alias = re.escape(join.alias.lower())
    # Unqualified names come from raw SQL, and may be this table's.
    others = re.sub(rf"""["`](?!{alias}["`])[^"`]+["`]\.["`][^"`]+["`]""", "", text)
    read = [
        f for f in fields if re.search(rf"(?<!\w){re.escape(str(f.column).lower())}(?!\w)", others)
    ]
    if len(read) == len(fields) or "*" in text or any(field.generated for field in read):
        return None
    return tuple(sorted(str(field.column).lower() for field in read))


def _with_implied_tables(contract: Contract) -> Iterator[tuple[type[Model], TenantField | None]]:
    """The declared models, their parents, and the many-to-many tables between them."""
    named = [*contract.depends, *filter(None, [contract.model])]
    for model, tenant_field in contract.depends.items():
        concrete = model._meta.concrete_model or model
        for part in [concrete, *concrete._meta.get_parent_list()]:
            yield part, tenant_field if part is concrete else None
    for model in named if contract.depends else ():
        for field in model._meta.many_to_many:
            through = field.remote_field.through
            if field.related_model in named and through and through._meta.auto_created:
                yield through, None
