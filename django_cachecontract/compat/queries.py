"""Compiles a queryset, and describes its columns in plain data."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import Expression, Field, Model, QuerySet
from django.db.models.expressions import Col, ColPairs
from django.utils import timezone


class Parameter(Expression):
    """A place in compiled SQL that is filled on each run."""

    def __init__(self, index: int, output_field: Field[Any, Any]) -> None:
        super().__init__(output_field)
        self.index = index

    def __repr__(self) -> str:
        return f"Parameter({self.index})"

    def as_sql(self, compiler: Any, connection: Any) -> tuple[str, Any]:
        return "%s", [self]


@dataclass(frozen=True)
class Sql:
    text: str
    params: tuple[Any, ...]

    def bind(self, values: Sequence[Any]) -> list[Any]:
        return [values[p.index] if type(p) is Parameter else p for p in self.params]


@dataclass(frozen=True)
class Selection:
    """Where one model's columns are in a result row."""

    model: type[Model]
    places: dict[str, int]
    attach: Callable[[Model, Model | None], None] | None
    related: tuple[Selection, ...]


def last_column_filtered(queryset: QuerySet[Any]) -> Any:
    """The column that the last ``filter()`` tested."""
    return getattr(queryset.query.where.children[-1], "lhs", None)


class Compiled:
    def __init__(self, queryset: QuerySet[Any], connection: BaseDatabaseWrapper) -> None:
        compiler = queryset.query.chain().get_compiler(connection=connection, elide_empty=False)
        with timezone.override(None):  # Its rows are shared by readers in every time zone.
            text, params = compiler.as_sql()
        self._describe(compiler, Sql(text, tuple(params)))

    @classmethod
    def of(cls, compiler: Any, sql: Sql | None = None) -> Compiled:
        """Describe the columns of a compiler whose ``as_sql()`` has already run."""
        compiled = cls.__new__(cls)
        compiled._describe(compiler, sql or Sql("", ()))
        return compiled

    def _describe(self, compiler: Any, sql: Sql) -> None:
        self._compiler, self._connection, self.sql = compiler, compiler.connection, sql
        self._selected: list[Any] = []
        for expression, *_ in self._compiler.select[: self._compiler.col_count]:
            pairs = isinstance(expression, ColPairs)
            self._selected += expression.get_cols() if pairs else [expression]

    def place_of(self, column: Any) -> int | None:
        """Where the column is in a result row, if it is selected."""
        for place, selected in enumerate(self._selected if isinstance(column, Col) else ()):
            is_same_table = isinstance(selected, Col) and selected.alias == column.alias
            if is_same_table and selected.target == column.target:
                return place
        return None

    def converters(self) -> dict[int, Callable[[Any], Any]]:
        """By place in the row: what turns the driver's value into the field's."""

        def chain(steps: list[Any], expression: Any) -> Callable[[Any], Any]:
            def convert(value: Any) -> Any:
                for step in steps:
                    value = step(value, expression, self._connection)
                return value

            return convert

        found = self._compiler.get_converters(self._selected)
        return {place: chain(*steps) for place, steps in found.items()}

    def has_custom_converter(self, place: int) -> bool:
        steps = self._selected[place].get_db_converters(self._connection)
        return any(not step.__module__.startswith("django.") for step in steps)

    def selects_binary(self) -> bool:
        kinds = (expression.output_field.db_type(self._connection) for expression in self._selected)
        return "bytea" in kinds

    def annotations(self) -> dict[str, int]:
        return dict(self._compiler.annotation_col_map)

    def selection(self) -> Selection:
        return self._selection(self._compiler.klass_info)

    def _selection(self, info: dict[str, Any]) -> Selection:
        places = {self._selected[i].target.attname: i for i in info["select_fields"]}
        in_order = [f.attname for f in info["model"]._meta.concrete_fields if f.attname in places]

        def attach(parent: Model, child: Model | None) -> None:
            info["local_setter"](parent, child)
            if child is not None:
                info["remote_setter"](child, parent)

        return Selection(
            info["model"],
            {attname: places[attname] for attname in in_order},
            attach if "local_setter" in info else None,
            tuple(map(self._selection, info.get("related_klass_infos", ()))),
        )
