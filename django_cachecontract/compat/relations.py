"""Where Django keeps an instance's related rows once they are loaded."""

from __future__ import annotations

from typing import Any
from weakref import ref

from django.db.models import Model, QuerySet
from django.db.models.base import ModelState
from django.db.models.fields.files import FieldFile

_DJANGOS = {"_state", "_prefetched_objects_cache", "_django_version"}
ORM_OBJECTS = (FieldFile, ModelState, QuerySet)


def own_attributes(instance: Model) -> dict[str, Any]:
    """A copy of an instance's attributes, without Django's bookkeeping."""
    held = vars(instance).copy()
    for name in _DJANGOS:
        held.pop(name, None)
    return held


def single_relations(instance: Model) -> dict[str, Any]:
    """What its foreign keys and one-to-one relations have loaded."""
    return instance._state.fields_cache


def loaded_relations(instance: Model) -> dict[str, Any]:
    found = dict(single_relations(instance))
    for name, rows in vars(instance).get("_prefetched_objects_cache", {}).items():
        found[name] = rows._result_cache
    return found


def set_prefetched(instance: Model, accessor: str, rows: list[Model]) -> None:
    """Make ``instance.<accessor>.all()`` give these rows, as ``prefetch_related()`` does."""
    prefetched = vars(instance).setdefault("_prefetched_objects_cache", {})
    prefetched.pop(accessor, None)
    queryset = getattr(instance, accessor).get_queryset()
    queryset._result_cache, queryset._prefetch_done = rows, True
    prefetched[accessor] = queryset


def parts_of_orm_object(value: Any) -> dict[str, object] | None:
    """What tells one of ``ORM_OBJECTS`` from another, without I/O. None if nothing does."""
    if isinstance(value, FieldFile):
        held = vars(value)
        is_stored = held["_committed"] and held["_file"] is None
        return {"name": value.name, "field": value.field} if is_stored else None
    if isinstance(value, ModelState):
        return {"db": value.db, "adding": value.adding, "relations": value.fields_cache}
    # Its filters matter even once it has rows, since the function may filter it further.
    sql, params = value.query.chain().get_compiler(value.db, elide_empty=False).as_sql()
    return {
        "sql": sql,
        "params": [*params],
        "using": value._db,
        "form": value._iterable_class,
        "prefetches": value._prefetch_related_lookups,
        "known": value._known_related_objects,
        "rows": value._result_cache,
    }


def link_peers(instances: list[Any]) -> list[Any]:
    """Let ``FETCH_PEERS`` load a relation for the whole list again, which pickling undoes."""
    mode = getattr(getattr(instances[0], "_state", None), "fetch_mode", None) if instances else None
    if getattr(mode, "track_peers", False):
        peers = list(map(ref, instances))
        for instance in instances:
            instance._state.peers = peers
    return instances
