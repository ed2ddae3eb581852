"""The ``Meta`` option, and the hooks that keep a cached copy from saving old values."""

from __future__ import annotations

import pickle
from collections.abc import Mapping
from typing import Any, Protocol

import django.db.migrations.state  # noqa: F401  (see allow_meta_option)
from django.db import DatabaseError
from django.db.models import Field, Model, options
from django.db.models.base import ModelState
from django.db.models.fields.related_descriptors import ForeignKeyDeferredAttribute
from django.db.models.query_utils import DeferredAttribute


def allow_meta_option(name: str) -> None:
    # Migrations took their copy of the names on import, above, so the option stays out of them.
    if name not in options.DEFAULT_NAMES:
        options.DEFAULT_NAMES = (*options.DEFAULT_NAMES, name)


class Origin(Protocol):
    def as_loaded(self) -> Mapping[str, Any]:
        """The copy's values, by attname, as they came from the cache."""


class Snapshot(dict[str, Any]):
    def as_loaded(self) -> Mapping[str, Any]:
        return self


class CopyState(ModelState):
    """The ``_state`` of an instance that came from the cache."""

    adding = False
    assigned: frozenset[str] = frozenset()
    origin: Origin
    # Django's finalizer only hurries along what the collector does, and costs a fifth of a hit.
    __del__ = object.__init__

    def __getstate__(self) -> dict[str, Any]:
        state = {**self.__dict__, "origin": Snapshot(self.origin.as_loaded())}
        state.pop("peers", None)
        return state


def mark_as_copy(instance: Model, origin: Origin) -> None:
    track_copies(type(instance))
    state = CopyState()
    state.__dict__.update(instance._state.__dict__, origin=origin, assigned=frozenset())
    state.fields_cache = dict(state.fields_cache)  # The old state empties its own when it dies.
    instance.__dict__["_state"] = state


def make_ordinary(instance: Model) -> None:
    """Undo ``mark_as_copy``, for the instance and those joined to it."""
    copied = instance._state
    if type(copied) is CopyState:
        state = instance.__dict__["_state"] = ModelState()
        state.db, state.adding = copied.db, False
        state.fields_cache = dict(copied.fields_cache)
        for related in filter(None, state.fields_cache.values()):
            make_ordinary(related)


def builds_plainly(model: type[Model]) -> bool:
    """Whether filling ``__dict__`` gives what ``from_db()`` would, signals aside."""
    bases = [base for base in model.__mro__ if base.__module__.partition(".")[0] != "builtins"]
    for base in bases:
        for method in ("__new__", "__init__", "from_db", "__setattr__"):
            own = vars(base).get(method)
            if base is not Model and own and not getattr(own, "replaces_nothing", False):
                return False
    plain = (DeferredAttribute, ForeignKeyDeferredAttribute)
    return all(type(getattr(model, f.attname)) in plain for f in model._meta.concrete_fields)


def track_copies(model: type[Model]) -> None:
    """Make the model notice assignments to cached copies, and save nothing else of them."""
    if getattr(model, "_tracks_cached_copies", False):
        return
    target: Any = model
    # A subclass's bases may put other methods between this class and the ones that it has now.
    own = {name: vars(model).get(name) for name in ("__setattr__", "clean_fields", "_do_update")}

    def inherited(instance: Model, name: str) -> Any:
        method = own[name]
        return method.__get__(instance) if method else getattr(super(target, instance), name)

    def __setattr__(self: Model, name: str, value: Any) -> None:
        if own["__setattr__"]:
            own["__setattr__"](self, name, value)
        else:
            super(target, self).__setattr__(name, value)
        state = self.__dict__.get("_state")
        if type(state) is CopyState:
            state.assigned |= {name}

    def clean_fields(self: Model, *args: Any, **kwargs: Any) -> None:
        state = self._state
        before = getattr(state, "assigned", None)
        try:
            inherited(self, "clean_fields")(*args, **kwargs)
        finally:
            # Cleaning assigns every field. One whose value it changes is still saved, as changed.
            if type(state) is CopyState and before is not None:
                state.assigned = before

    def _do_update(
        self: Model, base_qs: Any, using: str, pk: Any, values: list[Any], *rest: Any, **named: Any
    ) -> Any:
        update, state = inherited(self, "_do_update"), self._state
        update_fields = rest[0] if rest else named.get("update_fields")
        if type(state) is not CopyState or update_fields is not None or using != state.db:
            return update(base_qs, using, pk, values, *rest, **named)
        loaded = state.origin.as_loaded()
        if any(getattr(self, f.attname) != loaded[f.attname] for f in self._meta.pk_fields):
            return update(base_qs, using, pk, values, *rest, **named)  # Saved as another row.
        # The values have been through pre_save, so auto_now and receivers count as assignments.
        values = [
            (field, owner, value)
            for field, owner, value in values
            if field.attname in state.assigned or not _unchanged(field, value, loaded)
        ]
        state.assigned |= {field.attname for field, _, _ in values}
        if updated := update(base_qs, using, pk, values, *rest, **named):
            return updated
        raise getattr(self, "NotUpdated", DatabaseError)(
            f"This cached {self._meta.label} no longer exists, and saving a copy never inserts."
        )

    __setattr__.replaces_nothing = own["__setattr__"] is None  # type: ignore[attr-defined]
    target.__setattr__ = __setattr__
    target.clean_fields = clean_fields
    target._do_update = _do_update
    target._tracks_cached_copies = True


def _unchanged(field: Field[Any, Any], value: Any, loaded: Mapping[str, Any]) -> bool:
    if field.attname not in loaded:
        return True  # Deferred, and loaded since without being assigned.
    old = loaded[field.attname]
    if isinstance(value, dict | list):
        return repr(value) == repr(old)  # In JSON, True isn't 1.
    if value is old or (value == old) is True:
        return True
    try:
        return pickle.dumps(field.get_prep_value(value)) == pickle.dumps(field.get_prep_value(old))
    except (pickle.PicklingError, TypeError, ValueError):
        return False
