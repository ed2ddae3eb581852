"""Notices an N+1: one request running the same query for row after row. A cache only hides one."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from cachebox import LRUCache
from django.http import HttpRequest

from ..compat.call_sites import CallSite, call_site
from .traffic import Loop, RecordedShape

#: So many different keys of one shape, in one request, make a loop.
THRESHOLD = 5
MAX_LOOPS = 200


@dataclass(slots=True)
class _Runs:
    """Of one shape, in one request."""

    keys: set[int] = field(default_factory=set)
    count: int = 0
    loop: Loop | None = None


class LoopFinder:
    def __init__(self, loops: dict[str, Loop]) -> None:
        self._loops = loops
        #: Reading the stack is slow, so a view's loop is taken to be where it was the last time.
        self._known: LRUCache[tuple[str, int], Loop] = LRUCache(10 * MAX_LOOPS)

    def note(self, request: HttpRequest, view: str, shape: RecordedShape, key: int) -> None:
        by_shape: dict[int, _Runs] = vars(request).setdefault("_cachecontract_runs", {})
        runs = by_shape.get(id(shape)) or by_shape.setdefault(id(shape), _Runs())
        runs.count += 1
        if runs.loop:
            runs.loop.queries += 1
        elif len(runs.keys) < THRESHOLD:
            runs.keys.add(key)
            if len(runs.keys) == THRESHOLD and (loop := self._find(view, shape)):
                runs.loop = loop
                loop.requests += 1
                loop.queries += runs.count

    def _find(self, view: str, shape: RecordedShape) -> Loop | None:
        loop = self._known.get((view, id(shape)))
        if loop is None and len(self._loops) < MAX_LOOPS:
            site, model = call_site(), shape.tables[0].model
            new = Loop(site.place, model, _fix(site, shape), view)
            loop = self._known[view, id(shape)] = self._loops.setdefault(
                f"{site.place} {model}", new
            )
        return loop


def _fix(site: CallSite, shape: RecordedShape) -> str:
    if site.owner is None:
        return "Fetch the rows before the loop, with in_bulk() or an __in filter."
    where = f"to the query for the {site.owner._meta.label} rows"
    if site.relation:
        return f'Add select_related("{site.relation}") {where}.'
    tables = {use.model for use in shape.tables}
    names = [
        f'prefetch_related("{getattr(each, "accessor_name", each.name)}")'
        for each in site.owner._meta.get_fields()
        if (each.one_to_many or each.many_to_many) and _tables_of(each) == tables
    ]
    if not names:
        return f"Add a prefetch_related() or an annotation {where}, or stop deferring the field."
    return f"Add {' or '.join(names)} {where}. If the loop filters them, use a Prefetch."


def _tables_of(relation: Any) -> set[str]:
    through = getattr(relation, "through", None) or getattr(relation.remote_field, "through", None)
    models = filter(None, [relation.related_model, through])
    return {model._meta.concrete_model._meta.label for model in models}
