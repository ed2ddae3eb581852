"""Compares querysets by their filters, without compiling or running them."""

from __future__ import annotations

from typing import Any

from django.db.models import Lookup, QuerySet
from django.db.models.expressions import Col
from django.db.models.query import ModelIterable
from django.db.models.sql import Query


def gives_plain_rows(rows: QuerySet[Any]) -> bool:
    """Whether it gives instances, with nothing added to them, chosen by its filters alone."""
    query = rows.query
    return rows._iterable_class is ModelIterable and not (
        query.annotations
        or query.extra
        or query.extra_tables
        or query.is_sliced
        or query.combinator
        or query.distinct_fields
        or query.select_for_update
        or rows._db  # type: ignore[attr-defined]
        or rows._prefetch_related_lookups  # type: ignore[attr-defined]
    )


def filters_of(rows: QuerySet[Any]) -> list[object]:
    """Conditions that all hold for each row. Two that compare equal mean the same."""
    where = rows.query.where
    parts = [where] if where.negated or where.connector != "AND" else where.children
    return [_comparable(part, rows.model._meta.db_table) for part in parts]


def _comparable(part: Any, table: str) -> object:
    column = part.lhs if isinstance(part, Lookup) else None
    if isinstance(column, Col) and column.alias == table and part.rhs_is_direct_value():
        return column.target, part.lookup_name, part.rhs
    return object()  # A join's alias may stand for another table in another query.


def outline_of_subquery(value: object) -> tuple[object, str] | None:
    """The model and the filters of a queryset or a subquery. None for anything else."""
    query = getattr(value, "query", value)
    return (query.model, str(query.where)) if isinstance(query, Query) else None
