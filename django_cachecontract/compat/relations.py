"""Where Django keeps an instance's related rows once they are loaded."""

from __future__ import annotations

from typing import Any

from django.db.models import Model

_DJANGOS = {"_state", "_prefetched_objects_cache", "_django_version"}


def own_attributes(held: dict[str, Any]) -> dict[str, Any]:
    """An instance's attributes without Django's bookkeeping."""
    return {name: value for name, value in held.items() if name not in _DJANGOS}


def loaded_relations(instance: Model) -> dict[str, Any]:
    prefetched = getattr(instance, "_prefetched_objects_cache", {})
    lists = {name: rows._result_cache for name, rows in prefetched.items()}
    return {**instance._state.fields_cache, **lists}


def set_prefetched(instance: Model, accessor: str, rows: list[Model]) -> None:
    """Make ``instance.<accessor>.all()`` give these rows, as ``prefetch_related()`` does."""
    prefetched = vars(instance).setdefault("_prefetched_objects_cache", {})
    prefetched.pop(accessor, None)
    queryset = getattr(instance, accessor).get_queryset()
    queryset._result_cache, queryset._prefetch_done = rows, True
    prefetched[accessor] = queryset
