"""What a query's SQL says about which rows of each table can matter to its result.

Two kinds of fact narrow a table. A *pin* says that a column equals one of some parameters. An
*edge* says that a column equals a column of another table, so that the rows which matter there lead
to the rows which matter here. Leaving a fact out is always safe: it only widens.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..compat.select_trace import Clause, Condition, FromTable, TracedQuery, TracedSelect
from ..contracts.keys import AnyField
from .tables import column_name, kind_of, unique_keys

#: The positions of parameters. None stands for NULL.
Pin = tuple[int | None, ...]

# These match a condition with its columns as <0>, <1>..., its subquery as <S>, and no brackets.
_ONE_TEST = r"<0>(?:=%s|IN(?:VALUES)?%s(?:,%s)*|ISNULL)"
_ANY_OF = re.compile(rf"{_ONE_TEST}(?:OR{_ONE_TEST})*")
_TUPLES = re.compile(r"<0>(?:,<\d+>)*(?:=|IN(?:VALUES)?)%s(?:,%s)*|<0>=%s(?:(?:AND|OR)<\d+>=%s)*")


class Cell(NamedTuple):
    """A column of one table of the query."""

    table: FromTable
    field: AnyField


@dataclass(frozen=True)
class QueryEdge:
    """A row of the target matters only if it equals a row of the source that does."""

    source: Cell
    target: Cell


class OwnCondition(NamedTuple):
    """A condition on one table alone."""

    sql: str
    positions: tuple[int, ...]


class QueryGraph:
    def __init__(
        self,
        trace: TracedQuery,
        one_spelling: Callable[[AnyField], bool],
        impure: Sequence[str],
        hidden_sql: str,
    ) -> None:
        """``impure`` holds the pieces of SQL that may give another value each time.

        ``hidden_sql`` holds those of them that may also read any column.
        """
        self._impure = impure
        self._trace = trace
        self._one_spelling = one_spelling
        self._is_understood = not hidden_sql
        self._top = trace.selects[0]
        self.tables = [table for select in trace.selects for table in select.tables.values()]
        self.pins: dict[FromTable, dict[AnyField, Pin]] = defaultdict(dict)
        self.edges: list[QueryEdge] = []
        self.conditions: dict[FromTable, list[OwnCondition]] = defaultdict(list)
        self.columns: dict[FromTable, set[str]] = defaultdict(set)
        self._clauses: dict[FromTable, set[Clause]] = defaultdict(set)
        #: The tables that have a real row, not a LEFT JOIN's NULLs, in each row of their SELECT.
        self._required: set[FromTable] = set()

        for table in self.tables:
            if not table.is_left_joined:
                self._require(table)
        for select in reversed(trace.selects):
            self._read_mentions(select)
            for condition in select.conditions:
                self._read_condition(select, condition)
        for table in self.tables:
            self._read_join(table)
            for field in table.model._meta.local_concrete_fields if hidden_sql else ():
                name = column_name(field)
                if "*" in hidden_sql or name in hidden_sql.lower():
                    self.columns[table].add(name)
        self._pass_pins_on()

    def _require(self, table: FromTable | None) -> None:
        while table:
            self._required.add(table)
            table = table.parent if table.on else None

    def _read_mentions(self, select: TracedSelect) -> None:
        for alias, field, clause, _ in select.mentions:
            found = select.find(alias)
            others = (t for t in self.tables if field in t.model._meta.local_concrete_fields)
            for table in [found] if found else others:
                self.columns[table].add(column_name(field))
                self._clauses[table].add(clause if table.select is select else Clause.FILTER)

    def _read_join(self, table: FromTable) -> None:
        for theirs, ours in table.on if table.parent else ():
            assert table.parent
            parent, child = Cell(table.parent, theirs), Cell(table, ours)
            self._add_edge(parent, child)
            if table in self._required:
                self._add_edge(child, parent)

    def _read_condition(self, select: TracedSelect, condition: Condition) -> None:
        cells: list[Cell] = []
        text = condition.sql
        for subquery in condition.subqueries:
            text = text.replace(subquery.sql or "\0", "<S>")
        for alias, field, _, sql in condition.mentions:
            if not (table := select.find(alias)):
                return
            if (cell := Cell(table, field)) not in cells:
                cells.append(cell)
            text = text.replace(sql, f"<{cells.index(cell)}>")
        text = re.sub(r"[() ]", "", text)

        if condition.subqueries:
            self._read_subquery(select, condition.subqueries[0], cells, text)
        elif text in ("<0>=<1>", "<1>=<0>"):
            for source, target in (cells, cells[::-1]):
                # A subquery's condition says nothing about the rows of the query around it.
                if target.table.select is select:
                    self._require(target.table)
                    self._add_edge(source, target)
        elif len({cell.table for cell in cells}) == 1 and cells[0].table.select is select:
            positions = self._trace.positions(condition)
            if positions is not None:
                self._read_own_condition(condition, cells, text, positions)

    def _read_own_condition(
        self, condition: Condition, cells: list[Cell], text: str, positions: tuple[int, ...]
    ) -> None:
        table = cells[0].table
        is_plain = bool(_ANY_OF.fullmatch(text))
        if is_plain or not any(piece in condition.sql for piece in self._impure):
            self.conditions[table].append(OwnCondition(condition.sql, positions))
        if is_plain and "ISNULL" in text:
            # After a LEFT JOIN, NULL may mean "no row", which any row can put an end to.
            if not table.is_left_joined:
                self._pin(cells[0], (*positions, None))
        elif is_plain or (condition.compares_tuples and _TUPLES.fullmatch(text) and positions):
            self._require(table)
            for index, cell in enumerate(cells if len(positions) % len(cells) == 0 else ()):
                self._pin(cell, positions[index :: len(cells)])

    def _read_subquery(
        self, select: TracedSelect, inner: TracedSelect, cells: list[Cell], text: str
    ) -> None:
        if text == "EXISTS<S>" and not inner.is_grouped:
            # No row passes without a partner in the subquery.
            for edge in list(self.edges):
                if edge.source.table.select is select and edge.target.table.select is inner:
                    self._require(edge.source.table)
                    self._add_edge(edge.target, edge.source)
        elif text in ("<0>IN<S>", "<0>=<S>") and len(inner.selected) == 1 and inner.selected[0]:
            alias, field = inner.selected[0]
            if (table := inner.tables.get(alias)) and cells[0].table.select is select:
                self._require(cells[0].table)
                self._add_edge(Cell(table, field), cells[0])
                picks_rows = inner.is_sliced or inner.is_grouped or inner.compares_rows
                is_whole = self._is_understood and not picks_rows
                if "IN" in text and table in self._required and is_whole:
                    self._add_edge(cells[0], Cell(table, field))

    def _pin(self, cell: Cell, pin: Pin) -> bool:
        known = self.pins[cell.table].get(cell.field)
        if is_narrower := known is None or len(pin) < len(known):
            self.pins[cell.table][cell.field] = pin
        return is_narrower

    def _add_edge(self, source: Cell, target: Cell) -> None:
        fields = (source.field, target.field)
        if kind_of(source.field) == kind_of(target.field) and all(map(self._one_spelling, fields)):
            self.edges.append(QueryEdge(source, target))

    def _pass_pins_on(self) -> None:
        while any(
            self._pin(edge.target, pin)
            for edge in self.edges
            if (pin := self.pins[edge.source.table].get(edge.source.field))
        ):
            pass

    def pins_of_one_row(self, table: FromTable) -> list[AnyField] | None:
        """Pinned columns that leave at most one row, unless a parameter is NULL."""
        pins = self.pins[table]
        for key in unique_keys(table.model):
            if all(len(pins.get(f, ())) == 1 and pins[f] != (None,) for f in key):
                return list(key)
        return None

    def place_of(self, edge: QueryEdge) -> int | None:
        """Where the result shows the value that the edge's source has."""
        source, target = edge.source, edge.target
        is_join = self._is_join(edge) and not (
            source.table.is_restricted or target.table.is_restricted
        )
        same = is_join and (target.table in self._required or _is_enforced(source, target))
        for cell in [source, target] if same else [source]:
            selected = (cell.table.alias, cell.field)
            if cell.table.select is self._top and selected in self._top.selected:
                return self._top.selected.index(selected)
        return None

    def hides_nothing(self, edge: QueryEdge) -> bool:
        """Whether no change beyond the edge can bring another of the source's values into view.

        Then only the rows that the result itself leads to can matter.
        """
        top, inner = self._top, edge.target.table.select
        if not self._is_understood or edge.source.table.select is not top:
            return False
        if inner is not top:
            is_selected = inner.outer is top and inner.clause is Clause.SELECT
            moves_rows = top.orders_by_computed or top.is_distinct or top.is_grouped
            return is_selected and not top.compares_rows and not (top.is_sliced and moves_rows)
        if not self._is_join(edge):
            return False
        multiplies = False
        # These depend on how many rows a join gives, even if they name none of its columns.
        orders_by_count = top.is_grouped and top.is_sliced and top.orders_by_computed
        counts_rows = top.compares_rows or top.has_having or orders_by_count
        for source, target in self._beyond(edge.source, edge.target):
            clauses = self._clauses[target.table]
            if Clause.FILTER in clauses or (Clause.ORDER in clauses and top.is_sliced):
                return False
            if Clause.ORDER in clauses and top.compares_rows:
                return False
            if not self._keeps_rows(source, target, is_first=source == edge.source):
                return False
            multiplies = multiplies or not target.field.unique
            # Grouping folds the extra rows up again, unless it is by one of their columns.
            folded = top.is_grouped and Clause.GROUP not in clauses
            if multiplies and (counts_rows or (top.has_offset and not folded)):
                return False
        return True

    def _is_join(self, edge: QueryEdge) -> bool:
        ends = [(edge.source, edge.target), (edge.target, edge.source)]
        return any(
            child.table.parent is parent.table
            and [*child.table.on] == [(parent.field, child.field)]
            for parent, child in ends
        )

    def _beyond(self, source: Cell, target: Cell) -> Iterator[tuple[Cell, Cell]]:
        """This join, and every join that is reached through it."""
        yield source, target
        here = target.table
        for other in here.select.tables.values():
            if other is not source.table and other.parent is here:
                ours, theirs = other.on[0] if other.on else (here.model._meta.pk,) * 2
            elif other is not source.table and other is here.parent:
                theirs, ours = here.on[0] if here.on else (here.model._meta.pk,) * 2
            else:
                continue
            yield from self._beyond(Cell(here, ours), Cell(other, theirs))

    def _keeps_rows(self, source: Cell, target: Cell, *, is_first: bool) -> bool:
        """Whether the join keeps each row of the source, whatever the target holds."""
        child = target.table if target.table.parent is source.table else source.table
        if child is target.table and child.is_left_joined:
            return len(child.on) == 1
        # The first source's own NULLs drop its rows, but its own dependencies cover that.
        may_be_null = not is_first and (source.field.null or source.table.is_left_joined)
        is_plain = len(child.on) == 1 and not child.is_restricted
        return is_plain and _is_enforced(source, target) and not may_be_null


def _is_enforced(source: Cell, target: Cell) -> bool:
    """Whether the database sees to it that the source's value is found in the target."""
    field = source.field
    has_constraint = getattr(field, "db_constraint", False) and source.table.model._meta.managed
    return bool(has_constraint and getattr(field, "target_field", None) == target.field)
