"""Describes a query for a recording, by the planner that caching itself uses."""

from __future__ import annotations

from collections.abc import Iterator
from types import GeneratorType
from typing import Any

from django.db.models import Model, UniqueConstraint
from django.http import HttpRequest

from ..compat.commit_hooks import atomic_depth
from ..compat.filters import selects_only_fields, takes_locks
from ..compat.selects import Select
from ..context import bypassing
from ..planning.planner import plan_query
from ..reads.source import computing
from .traffic import RecordedShape, TableUse


def would_be_cached(request: HttpRequest, select: Select, result: Any) -> bool:
    """The main rules of ``queries``, which isn't running where nothing is declared."""
    connection = select.connection
    allowed_depth = int(connection.settings_dict["ATOMIC_REQUESTS"])
    return (
        request.method in ("GET", "HEAD")
        and not (bypassing.get() or computing.get())
        and type(result) is not GeneratorType  # iterator()
        and not takes_locks(select.query)
        and atomic_depth(connection) <= allowed_depth
    )


def describe(select: Select) -> tuple[RecordedShape, list[int]]:
    """The shape, and the positions of the parameters that foreign keys are compared with."""
    planned, model = plan_query(select.query, select.connection, {}), select.query.model
    concrete = model._meta.concrete_model
    reads = sorted(planned.tables, key=lambda read: read.model._meta.concrete_model is not concrete)
    tables = [
        TableUse(
            read.model._meta.concrete_model._meta.label,  # type: ignore[union-attr]
            read.table,
            None if read.columns is None else sorted(read.columns),
        )
        for read in reads
    ]
    pinned = {
        field.name: places
        for field in model._meta.concrete_fields
        if (places := reads[0].pins.get(str(field.column).lower()))
    }
    unique_by = next((names for names in _unique_keys(model) if {*names} <= pinned.keys()), [])
    is_plain = len(reads) == 1 and selects_only_fields(select.query)
    foreign = [
        place
        for read in reads
        for field in read.model._meta.local_concrete_fields
        if field.is_relation or field.primary_key
        for place in read.pins.get(str(field.column).lower(), ())
    ]
    shape = RecordedShape(
        tables=tables,
        refusal=str(planned.refusal or ""),
        unique_by=unique_by,
        is_lookup=bool(unique_by) and is_plain and len(select.params) == len(unique_by),
    )
    return shape, foreign


def _unique_keys(model: type[Model]) -> Iterator[list[str]]:
    meta = model._meta
    yield [field.name for field in meta.pk_fields]
    yield from ([field.name] for field in meta.concrete_fields if field.unique)
    yield from map(list, meta.unique_together)
    for constraint in meta.total_unique_constraints:
        if isinstance(constraint, UniqueConstraint) and constraint.fields:
            yield list(constraint.fields)
