"""The one function that takes a query to its dependencies. It does no I/O and knows no policy.

The tables of a query are taken one at a time, narrowest first. Each is watched by the parameters
that pin it, or by the values that lead to it from a table already taken, or else as a whole. So
every chain of links starts at a table whose keys don't depend on the data, and a write that brings
a new row into the result must touch a key somewhere along one.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import Model

from ..compat.queries import Parameter
from ..compat.select_trace import FromTable, TracedQuery, is_explained, takes_locks, trace
from ..contracts.keys import AnyField
from .query_dependencies import (
    ByLink,
    ByParams,
    Probe,
    QueryDependencies,
    TableDependency,
    TableRead,
)
from .query_graph import Cell, OwnCondition, QueryEdge, QueryGraph
from .refusals import Refusal, refusal_of
from .tables import (
    column_name,
    generic_id_fields,
    has_one_spelling,
    kind_of,
    table_name,
    tables,
    tables_read,
    unique_keys,
)
from .watches import Watch

__all__ = ["QueryDependencies", "Refusal", "plan_query"]

# The ways to take a table, best first.
_BY_UNIQUE_KEY, _BY_KNOWN_VALUES, _BY_PARAMS, _BY_PROBE, _FILTERED, _WHOLE = range(6)


def plan_query(
    query: Any,
    connection: BaseDatabaseWrapper,
    watches: Mapping[str, Iterable[Watch]] | None,
    one_spelling: Callable[[AnyField], bool] | None = None,
    tenant_model: type[Model] | None = None,
    *,
    all_columns: bool = False,
) -> QueryDependencies:
    """The narrowest of ``watches`` that are sound for the query.

    With None, it makes up the watches that fit best, on the columns that a ``Parameter`` pins.
    ``all_columns`` is for a query that stands for others, which may select any column of its rows.
    """
    if takes_locks(query) or is_explained(query):
        return QueryDependencies("", Refusal.LOCK if takes_locks(query) else Refusal.EXPLAIN)
    traced = trace(query, connection, elide_empty=watches is not None)
    refused = [(why, p.sql) for p in traced.parts if (why := refusal_of(p, connection.vendor))]
    if not traced.selects:
        refused = [(Refusal.CUSTOM_SQL, "")]
    hidden_sql = " ".join(sql or traced.sql for why, sql in refused if why.hides_reads)

    reads: list[TableRead] = []
    steps: list[TableDependency] = []
    unwatched: set[str] = set()
    if traced.selects:
        one_spelling = one_spelling or partial(has_one_spelling, connection=connection)
        graph = QueryGraph(traced, one_spelling, [sql for _, sql in refused], hidden_sql)
        planner = _Planner(traced, graph, connection, watches, one_spelling, tenant_model)
        reads = [planner.read_of(table, all_columns=all_columns) for table in graph.tables]
        steps = planner.steps(dict(zip(graph.tables, reads, strict=True)))
        unwatched = planner.unwatched
    if hidden_sql:
        named = partial(tables_read, vendor=connection.vendor)
        pieces = " ".join(sql for why, sql in refused if why.hides_reads)
        for name in named(pieces) | (named(traced.sql) - Counter(read.table for read in reads)):
            reads.append(TableRead(tables()[name].model, name, None, {}))
            if whole := _watch_on(watches, reads[-1], ()):
                steps.append(TableDependency(None, ByParams(whole)))
            else:
                unwatched.add(name)
    refusal = refused[0][0] if refused else None
    return QueryDependencies(traced.sql, refusal, tuple(reads), frozenset(unwatched), tuple(steps))


def _covering(watches: Mapping[str, Iterable[Watch]], read: TableRead) -> list[Watch]:
    # Another release's watch, or another model's, may not know all of this model's columns.
    every = set(map(column_name, read.model._meta.local_concrete_fields))
    columns = every if read.columns is None else read.columns
    found = (watch for watch in watches.get(read.table, ()) if watch.covers(columns))
    return sorted(found, key=lambda watch: (not watch.by_column, watch.id))


def _watch_on(
    watches: Mapping[str, Iterable[Watch]] | None, read: TableRead, columns: tuple[str, ...]
) -> Watch | None:
    if watches is not None:
        return next((w for w in _covering(watches, read) if w.columns == columns), None)
    if read.columns is None:
        return Watch(read.table, columns)
    # A watch can't read no columns: that is stored in the same way as reading them all.
    reads = read.columns or map(column_name, read.model._meta.pk_fields)
    return Watch(read.table, columns, tuple(sorted(reads)))


class _Planner:
    def __init__(
        self,
        traced: TracedQuery,
        graph: QueryGraph,
        connection: BaseDatabaseWrapper,
        watches: Mapping[str, Iterable[Watch]] | None,
        one_spelling: Callable[[AnyField], bool],
        tenant_model: type[Model] | None,
    ) -> None:
        self._params = traced.params
        self._graph = graph
        self._quote = connection.ops.quote_name
        self._watches = watches
        self._one_spelling = one_spelling
        self._tenant_model = tenant_model
        self.unwatched: set[str] = set()
        #: The tables that have been taken, in order, and the edge that each was reached by.
        self._taken: dict[FromTable, QueryEdge | None] = {}

    def read_of(self, table: FromTable, *, all_columns: bool) -> TableRead:
        meta, columns = table.model._meta, self._graph.columns[table]
        unread = [f for f in meta.local_concrete_fields if column_name(f) not in columns]
        # A generated column changes with the columns that it is made from.
        is_derived = any(f.generated and f not in unread for f in meta.local_concrete_fields)
        pins = {
            column_name(field): tuple(at for at in pin if at is not None)
            for field, pin in self._graph.pins[table].items()
            if None not in pin and self._one_spelling(field)
        }
        some = None if all_columns or is_derived or not unread else frozenset(columns)
        return TableRead(table.model, table_name(meta.db_table), some, pins)

    def steps(self, reads: Mapping[FromTable, TableRead]) -> list[TableDependency]:
        by_params = {}
        for table, read in reads.items():
            if found := self._by_params(table, read):
                by_params[table] = found
            else:
                self.unwatched.add(read.table)
        steps: list[TableDependency] = []
        while waiting := [table for table in by_params if table not in self._taken]:
            options = [self._best_way(table, reads[table], by_params[table]) for table in waiting]
            _, table, edge, link = min(options, key=lambda option: option[0])
            self._taken[table] = edge
            steps.append(TableDependency(reads[table].columns, by_params[table], link))
        for index, table in enumerate(self._taken):
            links = [step.link for step in steps if step.link and step.link.source == index]
            if columns := tuple({link.source_sql: None for link in links if link.may_probe}):
                steps[index] = replace(steps[index], probe=self._probe(table, columns))
        return steps

    def _by_params(self, table: FromTable, read: TableRead) -> ByParams | None:
        pins = self._graph.pins[table]
        fields = {column_name(field): field for field in pins if self._one_spelling(field)}
        if self._watches is None:
            # The tenant is parameter 0, so its column comes first.
            keyed = sorted(
                (parameter.index, name)
                for name, positions in read.pins.items()
                if len(positions) == 1
                and type(parameter := self._params[positions[0]]) is Parameter
            )
            watch = _watch_on(None, read, tuple(name for _, name in keyed))
            assert watch
            return ByParams(watch, tuple(pins[fields[name]] for name in watch.columns))
        usable = {
            watch.columns: watch
            for watch in reversed(_covering(self._watches, read))
            if set(watch.columns) <= set(fields)
        }

        def breadth(watch: Watch) -> tuple[Any, ...]:
            key = [fields[name] for name in watch.columns]
            has_null = any(None in pins[field] for field in key)
            is_unique = _is_unique(table.model, key) and not has_null
            closeness = max((self._closeness(table.model, field) for field in key), default=0)
            return not key, not is_unique, has_null, -closeness, -len(key), watch.columns

        best = None
        for watch in sorted(usable.values(), key=breadth, reverse=True):
            key = [fields[name] for name in watch.columns]
            best = ByParams(watch, tuple(pins[f] for f in key), tuple(map(kind_of, key)), best)
        return best

    def _closeness(self, model: type[Model], field: AnyField) -> int:
        """A guess at how few rows, and how few of other tenants' rows, share a value."""
        target = field.related_model
        if field in generic_id_fields(model):
            return 4
        if not isinstance(target, type) or target._meta.concrete_model is self._tenant_model:
            return 2
        return 3 if self._tenant_model and _leads_to(target, self._tenant_model, set()) else 1

    def _best_way(
        self, table: FromTable, read: TableRead, by_params: ByParams
    ) -> tuple[int, FromTable, QueryEdge | None, ByLink | None]:
        watched = by_params.watch.columns
        key = [field for field in self._graph.pins[table] if column_name(field) in watched]
        if _is_unique(table.model, key) and not any(None in pin for pin in by_params.pins):
            return _BY_UNIQUE_KEY, table, None, None
        rank = _BY_PARAMS if key else _FILTERED if self._graph.conditions[table] else _WHOLE
        best: tuple[int, FromTable, QueryEdge | None, ByLink | None] = (rank, table, None, None)
        for source in self._taken:
            for edge in self._graph.edges:
                if edge.source.table is not source or edge.target.table is not table:
                    continue
                if column_name(edge.target.field) in watched:
                    continue
                if link := self._link(edge, read, may_probe=not key):
                    is_known = link.shares_values or link.place is not None
                    # Many rows of a table are a poor trade for the one key that pins it.
                    if is_known and (not key or edge.target.field.unique):
                        rank = _BY_KNOWN_VALUES
                    elif link.may_probe:
                        rank = _BY_PROBE
                    else:
                        continue
                    if rank < best[0]:
                        best = (rank, table, edge, link)
        return best

    def _link(self, edge: QueryEdge, read: TableRead, *, may_probe: bool) -> ByLink | None:
        graph, source = self._graph, edge.source
        if not (watch := _watch_on(self._watches, read, (column_name(edge.target.field),))):
            return None
        reached_by = self._taken[source.table]
        place, one_row_if = graph.place_of(edge), None
        if not graph.hides_nothing(edge):
            one_row_if = self._one_row_if(source.table)
            place = None if one_row_if is None else place
        is_narrowed = reached_by or graph.pins[source.table] or graph.conditions[source.table]
        return ByLink(
            watch,
            source=list(self._taken).index(source.table),
            source_sql=self._sql(source),
            sql=self._sql(edge.target),
            shares_values=bool(reached_by and reached_by.target == source),
            place=place,
            one_row_if=one_row_if,
            may_probe=may_probe and bool(is_narrowed or self._watches is None),
        )

    def _one_row_if(self, table: FromTable) -> tuple[tuple[int, str], ...] | None:
        """The parameters that leave one row of the table to matter, if any do."""
        if key := self._graph.pins_of_one_row(table):
            pins = self._graph.pins[table]
            return tuple((at, kind_of(f)) for f in key for at in pins[f] if at is not None)
        edge = self._taken[table]
        return self._one_row_if(edge.source.table) if edge and edge.target.field.unique else None

    def _probe(self, table: FromTable, columns: tuple[str, ...]) -> Probe:
        conditions = list(self._graph.conditions[table])
        for field, pin in self._graph.pins[table].items():
            positions = tuple(at for at in pin if at is not None)
            # A pin that came over a join isn't among the table's own conditions.
            if positions == pin and not any(set(pin) <= set(c.positions) for c in conditions):
                test = f"{self._sql(Cell(table, field))} IN ({', '.join(['%s'] * len(pin))})"
                conditions.append(OwnCondition(test, positions))
        return Probe(table.sql, columns, tuple(conditions), is_exhaustive=self._watches is None)

    def _sql(self, cell: Cell) -> str:
        return self._quote(str(cell.field.column))


def _is_unique(model: type[Model], fields: Iterable[AnyField]) -> bool:
    return any(set(key).issubset(fields) for key in unique_keys(model))


def _leads_to(model: type[Model], goal: type[Model], seen: set[type[Model]]) -> bool:
    seen.add(model)
    targets = {field.related_model for field in model._meta.concrete_fields}
    return goal in targets or any(
        _leads_to(target, goal, seen)
        for target in targets
        if isinstance(target, type) and target not in seen
    )
