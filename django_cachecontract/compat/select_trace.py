"""Compiles a query with a compiler that takes notes, and returns the notes as plain data.

Django adds joins, splits conditions and drops empty ones while it compiles. Watching it do so
describes the SQL that is really sent, with no second copy of those rules to keep up to date.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cache
from typing import Any, NamedTuple

from django.apps import apps
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import Aggregate, Field, Model, Window
from django.db.models.expressions import Col, ColPairs, RawSQL, Ref
from django.db.models.fields.tuple_lookups import TupleExact, TupleIn
from django.db.models.sql.datastructures import Join
from django.db.models.sql.where import ExtraWhere, WhereNode


class Clause(Enum):
    SELECT = auto()
    GROUP = auto()
    ORDER = auto()
    #: The equality that joins two tables.
    JOIN = auto()
    #: Anything else, all of which may decide which rows come back.
    FILTER = auto()


@dataclass(eq=False)
class FromTable:
    """One table in one FROM clause."""

    select: TracedSelect
    alias: str
    model: type[Model]
    #: As it would be written in a FROM clause of its own.
    sql: str
    parent: FromTable | None = None
    is_left_joined: bool = False
    #: Pairs of the parent's field and this table's.
    on: Sequence[tuple[Field[Any, Any], Field[Any, Any]]] = ()
    #: Whether the ON clause says more than that.
    is_restricted: bool = False


class Mention(NamedTuple):
    """A column, where the SQL names it."""

    alias: str
    field: Field[Any, Any]
    clause: Clause
    sql: str


@dataclass
class Condition:
    """One of the conditions that a WHERE clause joins with AND."""

    sql: str
    params: Sequence[Any]
    mentions: list[Mention]
    subqueries: list[TracedSelect]
    compares_tuples: bool


@dataclass(eq=False)
class TracedSelect:
    """One SELECT. That of a union, or around a derived table, has no tables of its own."""

    outer: TracedSelect | None
    #: Where it is in the outer one.
    clause: Clause
    sql: str = ""
    params: Sequence[Any] = ()
    tables: dict[str, FromTable] = field(default_factory=dict)
    mentions: list[Mention] = field(default_factory=list)
    conditions: list[Condition] = field(default_factory=list)
    #: For each column of the result, its alias and field, or None if it is computed.
    selected: list[tuple[str, Field[Any, Any]] | None] = field(default_factory=list)
    is_sliced: bool = False
    has_offset: bool = False
    is_distinct: bool = False
    is_grouped: bool = False
    #: With a window or DISTINCT ON, a row of the result depends on its neighbours.
    compares_rows: bool = False
    orders_by_computed: bool = False
    has_having: bool = False

    def find(self, alias: str) -> FromTable | None:
        """The table that an alias stands for here, by SQL's rule: the innermost."""
        return self.tables.get(alias) or (self.outer.find(alias) if self.outer else None)


class Part(NamedTuple):
    """An expression, a lookup, a query or a compiler that had a say in the SQL."""

    node: Any
    sql: str
    is_raw: bool = False


@dataclass
class TracedQuery:
    sql: str
    params: Sequence[Any]
    #: Outermost first. Empty if the query couldn't be followed.
    selects: list[TracedSelect]
    parts: list[Part]
    _positions: dict[int, int]

    def positions(self, condition: Condition) -> tuple[int, ...] | None:
        """Where the condition's parameters are among the query's."""
        found = [self._positions.get(id(param), -1) for param in condition.params]
        return None if -1 in found else tuple(found)


def takes_locks(query: Any) -> bool:
    return bool(query.select_for_update)


def is_explained(query: Any) -> bool:
    return bool(query.explain_info)


def trace(query: Any, connection: BaseDatabaseWrapper, *, elide_empty: bool) -> TracedQuery:
    compiler = _copy(query).get_compiler(connection=connection, elide_empty=elide_empty)
    compiler.using = connection.alias if hasattr(query, "inner_query") else None
    sql, params = compiler.as_sql()
    notes = _Notes(connection)
    try:
        copy = _copy(query)
        traced, tagged = copy.get_compiler(connection=notes, elide_empty=elide_empty).as_sql()
    except Exception:  # Somebody's own expression may not accept a tagged parameter.
        traced, tagged = "", ()
    if traced != sql or len(tagged) != len(params) or not notes.is_complete:
        return TracedQuery(sql, params, [], [], {})
    positions = {id(param): index for index, param in enumerate(tagged) if type(param) is _Tag}

    def was_sent(select: TracedSelect) -> bool:
        # Django compiles a subquery for each clause, and drops those that are empty or repeated.
        tags = [id(param) for param in select.params if type(param) is _Tag]
        is_kept = bool(select.sql) and (not tags or any(tag in positions for tag in tags))
        return is_kept and (select.outer is None or was_sent(select.outer))

    return TracedQuery(sql, params, list(filter(was_sent, notes.selects)), notes.parts, positions)


def _copy(query: Any) -> Any:
    copy = query.clone()
    if hasattr(query, "inner_query"):
        copy.inner_query = query.inner_query.clone()
    return copy


class _Tag:
    """A parameter of a condition, wrapped so that it can be found in the finished query."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:  # Django drops repeated terms by comparing them.
        return type(other) is _Tag and bool(self.value == other.value)

    def __hash__(self) -> int:
        return 0


class _Operations:
    def __init__(self, real: Any) -> None:
        self._real = real

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def compiler(self, name: str) -> Any:
        return _taking_notes(self._real.compiler(name))


class _Notes:
    """Stands in for the connection, which is where each subquery gets its compiler from."""

    def __init__(self, real: BaseDatabaseWrapper) -> None:
        self._real = real
        self.ops = _Operations(real.ops)
        self.selects: list[TracedSelect] = []
        self.parts: list[Part] = []
        #: The compilers that are at work, innermost last.
        self.stack: list[_NoteTaker] = []
        self.is_complete = True

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


@cache
def _taking_notes(compiler: type) -> type:
    return type(compiler.__name__, (_NoteTaker, compiler), {"_real_class": compiler})


class _NoteTaker:
    query: Any
    select: Any
    where: Any
    having: Any
    _real_class: Any
    _select: TracedSelect
    _clause: Clause

    def __init__(self, query: Any, notes: _Notes, *args: Any) -> None:
        self._real: Any = super()
        self._real.__init__(query, notes, *args)  # type: ignore[misc]
        self._notes = notes
        outer = notes.stack[-1] if notes.stack else None
        self._clause = Clause.FILTER
        self._select = (
            TracedSelect(outer._select, outer._clause)
            if outer
            else TracedSelect(None, Clause.SELECT)
        )
        self._is_among_conditions = False
        self._join: Any = None
        self._restricted: set[str] = set()
        notes.selects.append(self._select)
        notes.parts += [Part(query, "", bool(query.extra_tables or query.extra_order_by))]
        notes.parts += [Part(self._real_class(query, notes, *args), "")]
        if inner := getattr(query, "inner_query", None):
            # Its compiler is asked for by the database's alias, which would go around us.
            def get_compiler(using: object, **options: Any) -> Any:
                del inner.get_compiler  # Or its clones would compile it in their place.
                return inner.get_compiler(None, notes, **options)

            inner.get_compiler = get_compiler

    @contextmanager
    def _within(self, clause: Clause) -> Iterator[None]:
        before, self._clause = self._clause, clause
        try:
            yield
        finally:
            self._clause = before

    def as_sql(self, *args: Any, **kwargs: Any) -> Any:
        self._notes.stack.append(self)
        try:
            sql, params = self._real.as_sql(*args, **kwargs)
        finally:
            self._notes.stack.pop()
        select, query = self._select, self.query
        select.sql, select.params = sql, params
        select.is_sliced, select.has_offset = query.is_sliced, bool(query.low_mark)
        select.is_distinct, select.has_having = query.distinct, bool(getattr(self, "having", None))
        select.compares_rows |= bool(query.distinct_fields)
        if select.tables:
            selected = [expression for expression, *_ in self.select]
            select.is_grouped = bool(query.group_by is not None or self.having) or any(
                expression.contains_aggregate for expression in selected
            )
            for expression in selected:
                cols = expression.get_cols() if type(expression) is ColPairs else [expression]
                for col in map(self._as_column, cols):
                    select.selected.append((col.alias, col.target) if type(col) is Col else None)
        return sql, params

    def get_select(self, *args: Any, **kwargs: Any) -> Any:
        with self._within(Clause.SELECT):
            return self._real.get_select(*args, **kwargs)

    def get_order_by(self) -> Any:
        with self._within(Clause.ORDER):
            return self._real.get_order_by()

    def get_group_by(self, *args: Any) -> Any:
        with self._within(Clause.GROUP):
            return self._real.get_group_by(*args)

    def get_from_clause(self) -> Any:
        result = self._real.get_from_clause()
        select, query = self._select, self.query
        for alias, table in query.alias_map.items():
            if not query.alias_refcount[alias] or table.table_name in query.extra_tables:
                continue
            on = getattr(table, "join_fields", ())
            model = _model_of(table.table_name, [query.model, *(own.model for _, own in on)])
            if model is None:
                self._notes.is_complete = False
                continue
            sql, _ = query.base_table_class(table.table_name, alias).as_sql(self, self._notes)
            select.tables[alias] = FromTable(
                select,
                alias,
                model,
                sql,
                select.tables.get(table.parent_alias),
                table.join_type == "LEFT OUTER JOIN",
                on,
                alias in self._restricted,
            )
        return result

    def compile(self, node: Any) -> Any:
        select, notes = self._select, self._notes
        was_among = self._is_among_conditions
        is_condition = was_among or node is getattr(self, "where", None)
        self._is_among_conditions = is_list = is_condition and _is_conjunction(node)
        mentioned, nested = len(select.mentions), len(notes.selects)
        join, self._join = self._join, node if isinstance(node, Join) else None
        clause = self._clause
        if join and type(node) is Col:
            clause = Clause.JOIN
        elif join:
            self._restricted.add(join.table_alias)
        elif isinstance(node, Window):
            select.compares_rows, clause = True, Clause.FILTER
        notes.stack.append(self)
        try:
            with self._within(clause):
                sql, params = self._real.compile(node)
                self._note(self._as_column(node), sql)
        finally:
            notes.stack.pop()
            self._is_among_conditions, self._join = was_among, join
        if is_condition and not is_list:
            subqueries = [each for each in notes.selects[nested:] if each.outer is select]
            if not subqueries:
                params = type(params)(map(_Tag, params))
            mentions, is_tuple = select.mentions[mentioned:], type(node) in (TupleExact, TupleIn)
            select.conditions.append(Condition(sql, params, mentions, subqueries, is_tuple))
        return sql, params

    def _note(self, node: Any, sql: str) -> None:
        select = self._select
        self._notes.parts.append(Part(node, sql, isinstance(node, RawSQL | ExtraWhere)))
        if isinstance(node, Col):
            select.mentions.append(Mention(node.alias, node.target, self._clause, sql))
        elif isinstance(node, ColPairs):  # It writes its columns out without asking us.
            cols: list[Any] = node.get_cols()
            for col in cols:
                self._note(col, col.as_sql(self, self._notes)[0])
        elif isinstance(node, Aggregate):
            select.orders_by_computed |= self._clause is Clause.ORDER
        elif isinstance(node, Ref):  # It names a selected expression, without repeating it.
            [source] = node.get_source_expressions()
            select.orders_by_computed |= (
                self._clause is not Clause.GROUP and type(source) is not Col
            )
            for each in source.flatten() if hasattr(source, "flatten") else ():
                if isinstance(col := self._as_column(each), Col):
                    select.mentions.append(Mention(col.alias, col.target, self._clause, sql))

    def _as_column(self, node: Any) -> Any:
        """A many-to-many prefetch selects a column of the table between as raw SQL."""
        if type(node) is RawSQL and not node.params:
            quote = self._notes.ops.quote_name
            for alias, table in self.query.alias_map.items():
                for _, joined in getattr(table, "join_fields", ())[:1]:
                    for each in joined.model._meta.local_concrete_fields:
                        if node.sql == f"{quote(alias)}.{quote(each.column)}":
                            return Col(alias, each)
        return node


def _is_conjunction(node: Any) -> bool:
    if type(node) is not WhereNode or node.negated:
        return False
    return node.connector == "AND" or len(node.children) == 1


def _model_of(db_table: str, likely: list[Any]) -> type[Model] | None:
    for models in (likely, apps.get_models(include_auto_created=True)):
        for model in models:
            if model and model._meta.db_table == db_table:
                return model._meta.concrete_model
    return None
