"""Says where two loads of one key differ, by name and never by value."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from django.db.models import Model, QuerySet

from ..compat.relations import single_relations
from ..reads.computed import value_in
from ..reads.instances import Layout
from ..reads.rows import RowSource
from ..reads.source import Source

#: In a field's place: rows are missing, extra or out of order; a computed value differs.
ROWS, VALUE = "(rows)", "(value)"


def differences(source: Source, one: Any, other: Any) -> set[str]:
    if one == other:
        return set()
    if source.is_transparent:  # A query's columns are known only by their places.
        return set() if source.same(one, other) else {ROWS}
    if not isinstance(source, RowSource):
        same = _equal(value_in(one), value_in(other), set())
        return set() if same else {VALUE}
    layout = source.layout
    identity = [layout.places[field.attname] for field in layout.model._meta.pk_fields]
    ours, theirs = ([[row[place] for place in identity] for row in raw] for raw in (one, other))
    if ours != theirs:
        return {ROWS}
    return {
        name
        for name, place in _columns(layout)
        for left, right in zip(one, other, strict=True)
        if not source.same(left[place], right[place])
    }


def _columns(layout: Layout, prefix: str = "") -> Iterator[tuple[str, int]]:
    for name, place in layout.places.items():
        yield prefix + name, place
    for related in layout.related:
        yield from _columns(related, f"{related.model._meta.object_name}.")


def _equal(one: Any, other: Any, met: set[tuple[int, int]]) -> bool:
    """Unlike ``==``, this looks inside instances, which compare by primary key or by identity."""
    if type(one) is not type(other):
        return bool(one == other)
    if isinstance(one, Mapping):
        return one.keys() == other.keys() and all(_equal(one[k], other[k], met) for k in one)
    if isinstance(one, list | tuple | QuerySet):
        pairs = zip(one, other, strict=False)
        return len(one) == len(other) and all(_equal(a, b, met) for a, b in pairs)
    kind: Any = type(one)
    if isinstance(one, Model) or (one is not other and kind.__eq__ is object.__eq__):
        if (id(one), id(other)) in met:
            return True
        met.add((id(one), id(other)))
        return _equal(_state(one), _state(other), met)
    return bool(one == other or repr(one) == repr(other))  # NaN isn't equal to itself.


def _state(value: Any) -> Any:
    if isinstance(value, Model):
        return {**vars(value), "_state": single_relations(value)}
    return value.__getstate__()
