"""Guards the instances that a cached query gives, as any other cached copy is."""

from __future__ import annotations

from collections.abc import Iterable
from copy import deepcopy

from django.db.models import Model

from ..compat.copies import Snapshot, mark_as_copy, origin_of
from ..compat.relations import single_relations
from ..context import query_block
from ..reads.instances import IMMUTABLE
from .repeats import QueryRow


class QuerySnapshot(Snapshot):
    """Tells a cached query's instances from those of an explicit contract."""


def guard(objects: Iterable[object], seen: set[int]) -> None:
    """For what Django's own iterables made. ``seen`` has the ids of instances to leave alone."""
    for each in objects:
        if isinstance(each, Model) and id(each) not in seen:
            seen.add(id(each))
            if origin_of(each) is None and not each._state.adding:
                mark_as_copy(each, _snapshot(each))
                guard(list(single_relations(each).values()), seen)


def _snapshot(instance: Model) -> QuerySnapshot:
    held, snapshot = vars(instance), QuerySnapshot()
    for field in instance._meta.concrete_fields:
        if (name := field.attname) not in held:
            continue
        value = held[name]
        try:
            if type(value) not in IMMUTABLE:
                value = deepcopy(value, {id(instance): instance})
        except Exception:  # A custom field's value. That column goes unguarded.
            continue
        snapshot[name] = value
    return snapshot


def is_overwritten_by_own_block(copy: Model) -> bool:
    """Without a cache, code could save an instance after updating its row. So it still can."""
    block, origin = query_block.get(), origin_of(copy)
    return isinstance(origin, QueryRow | QuerySnapshot) and bool(block and block.has_written(copy))
