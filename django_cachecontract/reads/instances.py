"""Makes fresh instances from rows as the database returned them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from operator import itemgetter
from sys import getsizeof
from typing import Any
from uuid import UUID

from django.db.models import Model
from django.db.models.signals import post_init, pre_init

from ..compat.copies import CopyState, mark_as_copy, track_copies
from ..compat.models import builds_plainly, from_db_of
from ..compat.queries import Compiled, Selection

IMMUTABLE = frozenset(
    {type(None), bool, int, float, str, bytes, Decimal, UUID, date, datetime, time, timedelta}
)
#: A prototype without its dict, and the largest value that a field converts another to.
_PROTOTYPE_BYTES, _CONVERTED_BYTES = 250, 112
_new, _set = object.__new__, object.__setattr__


class Layout:
    """How one model's instances are made from a query's rows."""

    def __init__(self, query: Compiled, alias: str, selection: Selection | None = None) -> None:
        top = selection is None
        selection = selection or query.selection()
        self.model, self.alias, self.attach = selection.model, alias, selection.attach
        self.attnames = list(selection.places)
        self.annotations = query.annotations() if top else {}
        self.places = {**selection.places, **self.annotations}
        self.pk_place = selection.places[self.model._meta.pk_fields[0].attname]
        converters = query.converters()
        self.converters = {
            name: converters[i] for name, i in self.places.items() if i in converters
        }
        #: A custom field may return anything, and may depend on who is asking.
        self.custom = {name for name, i in self.places.items() if query.has_custom_converter(i)}
        #: Django's own converters, which run once for all of a row's copies.
        self.shared_converters = [
            (n, c) for n, c in self.converters.items() if n not in self.custom
        ]
        self.names = tuple(self.places)
        #: Picks this model's values from a row. The extra place keeps a lone value in a tuple.
        self.pick = itemgetter(*self.places.values(), 0)
        self.related = [Layout(query, alias, related) for related in selection.related]
        #: About how much memory a ``RowPrototype`` holds, beyond its row.
        self.prototype_bytes: int = (
            _PROTOTYPE_BYTES
            + getsizeof({name: None for name in self.places})  # noqa: C420 (it grows as theirs do)
            + len(self.converters) * _CONVERTED_BYTES
            + sum(related.prototype_bytes for related in self.related)
        )
        track_copies(self.model)
        self.is_plain, self.from_db = builds_plainly(self.model), from_db_of(self.model)


class RowPrototype:
    """One row, ready to be copied."""

    __slots__ = ("fresh", "layout", "related", "row", "values")

    def __init__(self, layout: Layout, row: Sequence[Any]) -> None:
        self.layout, self.row = layout, row
        self.values = values = dict(zip(layout.names, layout.pick(row), strict=False))
        for name, convert in layout.shared_converters:
            if type(value := values[name]) in IMMUTABLE:
                values[name] = convert(value)
        #: Attributes whose values can't be shared, and are converted again for each copy.
        self.fresh: Sequence[str] = ()
        if layout.custom or not IMMUTABLE.issuperset(map(type, values.values())):
            self.fresh = [
                n for n, v in values.items() if n in layout.custom or type(v) not in IMMUTABLE
            ]
            values.update(dict.fromkeys(self.fresh))
        self.related: Sequence[tuple[Any, RowPrototype | None]] = ()
        if layout.related:
            self.related = [
                (each.attach, None if row[each.pk_place] is None else type(self)(each, row))
                for each in layout.related
            ]

    def as_loaded(self) -> dict[str, Any]:
        values, layout = self.values.copy(), self.layout
        for name in self.fresh:
            value = self.row[layout.places[name]]
            if type(value) not in IMMUTABLE:
                value = deepcopy(value)
            values[name] = layout.converters[name](value) if name in layout.converters else value
        return values

    def copy(self) -> Model:
        layout = self.layout
        model = layout.model
        values = self.as_loaded() if self.fresh else self.values.copy()
        if layout.is_plain and not (
            (post_init.receivers and post_init.has_listeners(model))
            or (pre_init.receivers and pre_init.has_listeners(model))
        ):
            instance = _new(model)
            state = values["_state"] = CopyState()
            state.db = layout.alias
            state.origin = self
            _set(instance, "__dict__", values)
        else:
            instance = self._through_from_db(values)
        for attach, related in self.related:
            attach(instance, related and related.copy())
        return instance

    def _through_from_db(self, values: Mapping[str, Any]) -> Model:
        layout = self.layout
        in_order = [values[attname] for attname in layout.attnames]
        instance = layout.from_db(layout.alias, layout.attnames, in_order)
        for name in layout.annotations:
            setattr(instance, name, values[name])
        mark_as_copy(instance, self)
        return instance


def list_copier(prototypes: list[RowPrototype]) -> Callable[[], list[Model]]:
    return lambda: [prototype.copy() for prototype in prototypes]
