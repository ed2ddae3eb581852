"""Gives a model its ``cached`` attribute, from ``Meta.cache_contracts`` or ``register()``."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from django.apps import apps
from django.db.models import Model
from django.db.models.signals import class_prepared
from django.dispatch import receiver
from django.utils.module_loading import import_string

from .compat.models import allow_meta_option
from .conf import suggest
from .contracts import registry
from .contracts.contract import as_tuple
from .contracts.declarations import CachedQueries, Declaration

if TYPE_CHECKING:
    from .reads.reader import Reader

allow_meta_option("cache_contracts")


Row = TypeVar("Row")


class Contracts(Generic[Row]):
    """``Model.cached``: a reader for each of the model's contracts, by name."""

    def __init__(self, model: type[Model]) -> None:
        self._model = model

    def __getattr__(self, name: str) -> Reader[Row]:
        if name.startswith("_"):
            raise AttributeError(name)
        declared = registry.declared_for(self._model)
        if name not in declared:
            label = self._model._meta.label
            raise AttributeError(
                f"{label} has no cache contract {name!r}. {suggest(name, list(declared))}"
            )
        path = registry.kind_of(declared[name]).reader
        if path is None:
            raise AttributeError(f"{self._model._meta.label}.{name} is read through the ORM.")
        reader: Reader[Row] = import_string(path)(partial(registry.resolve, self._model, name))
        setattr(self, name, reader)
        return reader

    def __dir__(self) -> list[str]:
        return list(registry.declared_for(self._model))


class _PerModel:
    """Keeps a subclass from answering with its parent's instances."""

    def __init__(self) -> None:
        self._by_model: dict[type[Model], Contracts[Any]] = {}

    def __get__(self, instance: object, owner: type[Model]) -> Contracts[Any]:
        try:
            return self._by_model[owner]
        except KeyError:
            return self._by_model.setdefault(owner, Contracts(owner))


def register(model: type[Model], *contracts: Declaration | Sequence[Declaration]) -> None:
    """Declare contracts for a model whose ``Meta`` isn't yours. Call it in ``ready()``."""
    if not (isinstance(model, type) and issubclass(model, Model)) or model._meta.abstract:
        raise TypeError(f"register() takes a concrete model class, not {model!r}.")
    groups = (given if isinstance(given, set) else as_tuple(given) for given in contracts)
    listed = [each for group in groups for each in group]
    taken = getattr(model, "cached", None)
    # Cached queries are read through the ORM, so they need no attribute.
    needs_attribute = not all(isinstance(each, CachedQueries) for each in listed)
    is_free = taken is None or isinstance(taken, Contracts)
    registry.add(model, listed, name_is_free=is_free or not needs_attribute)
    if taken is None:
        model.cached = _PerModel()  # type: ignore[attr-defined]


@receiver(class_prepared)
def _register_from_meta(sender: type[Model], **kwargs: object) -> None:
    if contracts := getattr(sender._meta, "cache_contracts", None):
        register(sender, contracts)
    elif sender._meta.apps is apps:
        registry.note_change()  # A wildcard in QUERIES may match it.
