"""A planned query's dependencies, and how they become the keys of one entry."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from math import prod
from typing import Any, NamedTuple

from django.db.models import Model

from .dependency_keys import DependencyKey, Value, canonical
from .query_graph import OwnCondition, Pin
from .refusals import Refusal
from .tables import is_spelled_as
from .watches import Watch

Params = Sequence[Any]
Rows = Sequence[Sequence[Any]]
#: Runs SQL on the connection that the query ran on.
Fetch = Callable[[str, Params], Rows]

#: An entry names at most this many rows of a table. Past that it depends on something wider.
MAX_VALUES = 500
#: A probe looks at no more rows than this, so that it stays cheap in a large tenant.
MAX_PROBED_ROWS = 5_000


class Unwatched(LookupError):
    """These parameters need a watch on a whole table, and the plan was given none."""


@dataclass(frozen=True)
class TableRead:
    """One use of a table, in the query or in a subquery."""

    model: type[Model]
    table: str
    #: None means all of them.
    columns: frozenset[str] | None
    #: For some columns, the positions of the parameters that they must equal one of.
    pins: Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class ByParams:
    """The rows whose watched columns equal some of the query's parameters."""

    watch: Watch
    pins: tuple[Pin, ...] = ()
    #: How each column spells its values. None if the parameters are known to be spelled so.
    kinds: tuple[str, ...] | None = None
    #: For parameters that are too many, or spelled otherwise.
    wider: ByParams | None = None

    def keys(self, params: Params, columns: frozenset[str] | None) -> list[DependencyKey]:
        choices = [[None if at is None else params[at] for at in pin] for pin in self.pins]
        is_usable = self.kinds is None or all(
            is_spelled_as(kind, value)
            for kind, values in zip(self.kinds, choices, strict=True)
            for value in values
        )
        if is_usable and (prod(map(len, choices)) <= MAX_VALUES or not self.wider):
            rows = set(product(*(map(canonical, values) for values in choices)))
            return self.watch.keys_read(rows, columns)
        if not self.wider:
            raise Unwatched(self.watch.table)
        return self.wider.keys(params, columns)


@dataclass(frozen=True)
class ByLink:
    """The rows whose watched column equals a value in another table's rows."""

    watch: Watch
    #: The other table's step, and its column.
    source: int
    source_sql: str
    #: This table's column.
    sql: str
    #: The source was itself found by that column, so the values are known already.
    shares_values: bool
    #: Where the result shows the values, if it can be trusted to.
    place: int | None
    #: If not None, the source is one row, which the result shows only if there is a result. That
    #: takes these parameters, by position and kind, to be values that equal one row at most.
    one_row_if: tuple[tuple[int, str], ...] | None
    may_probe: bool

    def shown_by(self, params: Params, rows: Rows | None) -> set[Any] | None:
        if self.place is None or rows is None:
            return None
        if self.one_row_if is not None and not (
            rows
            and all(
                params[at] is not None and is_spelled_as(k, params[at]) for at, k in self.one_row_if
            )
        ):
            return None
        return {row[self.place] for row in rows}


class Probe(NamedTuple):
    """Asks one table for the values that lead on from it, in rows that the result may hide."""

    table_sql: str
    columns: tuple[str, ...]
    conditions: tuple[OwnCondition, ...]
    #: Whether to look at any number of rows, as long as their values are few.
    is_exhaustive: bool

    def run(
        self, fetch: Fetch, params: Params, among: tuple[str, set[Any]] | None
    ) -> dict[str, set[Any]] | None:
        tests, values = [], []
        for sql, positions in self.conditions:
            given = [params[at] for at in positions]
            if not any(value is None for value in given):  # A contract's NULL key isn't "= NULL".
                tests.append(sql)
                values += given
        if among:
            column, wanted = among
            if not wanted:
                return {name: set() for name in self.columns}
            tests.append(f"{column} IN ({', '.join(['%s'] * len(wanted))})")
            values += sorted(wanted, key=str)
        if not (tests or self.is_exhaustive):
            return None
        rows = fetch(
            f"SELECT {'DISTINCT ' * self.is_exhaustive}{', '.join(self.columns)} "
            f"FROM {self.table_sql} WHERE {' AND '.join(f'({t})' for t in tests) or '1 = 1'} "
            f"LIMIT {MAX_PROBED_ROWS + 1}",
            values,
        )
        if len(rows) > MAX_PROBED_ROWS:
            return None
        return {name: {row[at] for row in rows} for at, name in enumerate(self.columns)}


@dataclass(frozen=True)
class TableDependency:
    """How one use of a table is depended on. With a link, ``by_params`` is the fallback."""

    columns: frozenset[str] | None
    by_params: ByParams
    link: ByLink | None = None
    probe: Probe | None = None


@dataclass(frozen=True)
class QueryDependencies:
    """Holds for every query with this SQL. An entry needs ``keys_before`` and ``keys_after``."""

    sql: str
    refusal: Refusal | None
    tables: tuple[TableRead, ...] = ()
    #: Tables that none of the given watches covers. A result that read one must not be kept.
    unwatched: frozenset[str] = frozenset()
    #: A link's source comes before it.
    steps: tuple[TableDependency, ...] = ()

    @property
    def watches(self) -> frozenset[Watch]:
        found = {step.link.watch for step in self.steps if step.link}
        for step in self.steps:
            way: ByParams | None = step.by_params
            while way:
                found.add(way.watch)
                way = way.wider
        return frozenset(found)

    @property
    def exact(self) -> tuple[tuple[Watch, tuple[int, ...]], ...]:
        """The watches of ``keys_before`` that one parameter for each column decides."""
        found = []
        for step in self.steps:
            positions = tuple(at for pin in step.by_params.pins for at in pin if at is not None)
            if not step.link and [(at,) for at in positions] == list(step.by_params.pins):
                found.append((step.by_params.watch, positions))
        return tuple(found)

    def keys_before(self, params: Params) -> list[DependencyKey]:
        """The keys that the parameters alone decide."""
        keys: list[DependencyKey] = []
        for step in self.steps:
            if not step.link:
                keys += step.by_params.keys(params, step.columns)
        return list(dict.fromkeys(keys))

    def keys_after(
        self, params: Params, rows: Rows | None, fetch: Fetch | None = None
    ) -> list[DependencyKey]:
        """The keys of the tables that are found through others.

        A probe may see later data than the query did. If it does, a row on the way to it has
        changed since the load began, and that row's key invalidates the entry.
        """
        keys: list[DependencyKey] = []
        linked: dict[int, set[Any]] = {}
        probed: dict[int, dict[str, set[Any]] | None] = {}

        def values_of(link: ByLink) -> set[Any] | None:
            source, known = self.steps[link.source], linked.get(link.source)
            if (shown := link.shown_by(params, rows)) is not None:
                return shown
            if link.shares_values and known is not None:
                return known
            if not (fetch and link.may_probe and source.probe):
                return None
            if link.source not in probed:
                among = (source.link.sql, known) if source.link and known is not None else None
                probed[link.source] = source.probe.run(fetch, params, among)
            found = probed[link.source]
            return found[link.source_sql] if found else None

        for index, step in enumerate(self.steps):
            if step.link:
                values = values_of(step.link)
                if values is None or len(values) > MAX_VALUES:
                    keys += step.by_params.keys(params, step.columns)
                    continue
                linked[index] = values - {None}
                spelled: list[tuple[Value]] = [(canonical(value),) for value in linked[index]]
                keys += step.link.watch.keys_read(spelled, step.columns)
        return list(dict.fromkeys(keys))
