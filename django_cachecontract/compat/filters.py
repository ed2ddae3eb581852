"""Tells what a queryset would do, without running it."""

from __future__ import annotations

from typing import Any

from django.db.models import Lookup, Manager, Model, QuerySet
from django.db.models.expressions import Col
from django.db.models.query import ModelIterable
from django.db.models.sql import Query
from django.db.models.sql.where import WhereNode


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


def base_manager(model: type[Model]) -> Manager[Any]:
    """The manager that Django follows foreign keys with."""
    return model._base_manager


def without_filters(rows: QuerySet[Any]) -> QuerySet[Any] | None:
    """The same kind of queryset for every row. None if its filters can't simply be dropped."""
    query = rows.query
    if type(query) is not Query or query.is_sliced or (query.where and len(query.alias_map) > 1):
        return None
    query.where = WhereNode()
    return rows


def does_more_than_build_rows(rows: QuerySet[Any]) -> bool:
    """Whether evaluating it takes more than making an instance of its model from each row."""
    kind, mode = type(rows), getattr(rows, "_fetch_mode", None)
    hooks = ("__iter__", "_fetch_all", "iterator")
    return bool(
        rows._iterable_class is not ModelIterable
        or rows._prefetch_related_lookups  # type: ignore[attr-defined]
        or mode is not getattr(QuerySet(rows.model), "_fetch_mode", None)
        or any(getattr(kind, name) is not getattr(QuerySet, name) for name in hooks)
    )


def has_djangos_query(rows: QuerySet[Any]) -> bool:
    """Whether its ``Query`` is Django's own, and not a subclass that may change the SQL."""
    return type(rows.query) is Query


def takes_locks(query: Query) -> bool:
    return query.select_for_update


def selects_only_fields(query: Query) -> bool:
    """Whether it has neither ``values()`` nor annotations."""
    return query.default_cols and not query.annotations


def columns_used(rows: QuerySet[Any]) -> str:
    """The query's SQL without its values."""
    return str(rows.query.sql_with_params()[0])


def has_same_filters(one: QuerySet[Any], other: QuerySet[Any]) -> bool:
    def joins(query: Query) -> dict[str, object]:
        return {a: table for a, table in query.alias_map.items() if query.alias_refcount[a]}

    return bool(one.query.where == other.query.where and joins(one.query) == joins(other.query))
