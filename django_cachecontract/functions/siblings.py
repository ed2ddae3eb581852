"""Keeps the other rows of a list out of one row's key.

A prefetched row leads to its parent, and so to the whole list. Keying each row by all of them would
take quadratic time, and an edit to one would drop the results of the rest. So a call is first keyed
without them, and run on copies that notice if it looks. Only then is it keyed by everything.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, TypeAlias

from django.db.models import Model
from django.utils.functional import SimpleLazyObject

from ..compat.relations import loaded_relations

#: Lists of rows, by their id().
Lists: TypeAlias = dict[int, Any]
Run: TypeAlias = Callable[[Mapping[str, Any]], object]

_UNPICKLABLE = (pickle.PicklingError, TypeError, AttributeError)


class NeedsSiblings:
    """Is cached in the place of a result that was computed from them."""


class _Watched(SimpleLazyObject):  # type: ignore[type-arg]
    """Stands for a list of siblings, and reports when it is used."""

    __class__ = property(lambda self: list)  # Being asked by isinstance() isn't use.


def siblings_in(arguments: Mapping[str, Any]) -> Lists:
    """The lists of each instance's kind that its parent holds, and so on for the parent."""
    found: Lists = {}
    rows = [value for value in arguments.values() if isinstance(value, Model)]
    seen = set(map(id, rows))
    while rows:
        row = rows.pop()
        for parent in loaded_relations(row).values():
            if not isinstance(parent, Model):
                continue
            held = [*vars(parent).values(), *loaded_relations(parent).values()]
            found |= {id(each): each for each in held if _lists_rows_like(row, each)}
            if id(parent) not in seen:
                seen.add(id(parent))
                rows.append(parent)
    return found


def _lists_rows_like(row: Model, value: Any) -> bool:
    if type(value) is _Watched:  # Set aside by a cached call that this one is made in.
        return True
    return type(value) is list and bool(value) and isinstance(value[0], row.__class__)


def run_without(siblings: Lists, run: Run, arguments: Mapping[str, Any]) -> object:
    """The result, or ``NeedsSiblings`` unless it is certain to owe nothing to them."""
    used: list[int] = []

    def use(key: int) -> object:
        used.append(key)
        return siblings[key]

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: object) -> int | None:
            return id(value) if id(value) in siblings else None

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, key: int) -> object:
            return _Watched(partial(use, key))

    buffer = io.BytesIO()
    try:
        Pickler(buffer).dump(dict(arguments))  # deepcopy() would empty the prefetched querysets.
    except _UNPICKLABLE:
        return NeedsSiblings
    buffer.seek(0)
    result = run(Unpickler(buffer).load())
    with suppress(*_UNPICKLABLE):  # Storing it will say so.
        pickle.dumps(result)  # It may hold a row, and so the list.
    return NeedsSiblings if used else result
