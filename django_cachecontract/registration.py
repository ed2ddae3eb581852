"""Gives a model its ``cached`` attribute, from ``Meta.cache_contracts`` or ``register()``."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar
from weakref import WeakKeyDictionary

from django.db.models import Model
from django.db.models.signals import class_prepared
from django.dispatch import receiver

from .compat.models import allow_meta_option
from .conf import suggest
from .contracts import registry
from .contracts.contract import as_tuple
from .contracts.declarations import ModelDeclaration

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
        # The read path imports this app's models, which can't be done while apps are loading.
        from .reads.reader import Reader

        declared = registry.declared_for(self._model)
        if name not in declared:
            label = self._model._meta.label
            raise AttributeError(
                f"{label} has no cache contract {name!r}. {suggest(name, list(declared))}"
            )
        reader: Reader[Row] = Reader(lambda: registry.resolve(self._model, name))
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


#: The call of ``register()`` that each declaration came from.
_calls: WeakKeyDictionary[ModelDeclaration, object] = WeakKeyDictionary()


def _outline(declaration: object) -> tuple[object, ...]:
    return type(declaration), getattr(declaration, "name", None), getattr(declaration, "key", None)


def register(model: type[Model], *contracts: ModelDeclaration | Sequence[ModelDeclaration]) -> None:
    """Declare contracts for a model whose ``Meta`` isn't yours. Call it in ``ready()``."""
    if not (isinstance(model, type) and issubclass(model, Model)) or model._meta.abstract:
        raise TypeError(f"register() takes a concrete model class, not {model!r}.")
    taken = getattr(model, "cached", None)
    groups = (given if isinstance(given, set) else as_tuple(given) for given in contracts)
    listed = [each for group in groups for each in group]
    # Tests that change or isolate apps run ready() again. That declares nothing new.
    caller = sys._getframe(1)
    call = (model, caller.f_code, caller.f_lineno, [_outline(each) for each in listed])
    if any(_calls.get(old) == call for old in registry.declared_for(model).values()):
        return
    _calls.update({each: call for each in listed if isinstance(each, ModelDeclaration)})
    registry.add(model, listed, name_is_free=taken is None or isinstance(taken, Contracts))
    if taken is None:
        model.cached = _PerModel()  # type: ignore[attr-defined]


@receiver(class_prepared)
def _register_from_meta(sender: type[Model], **kwargs: object) -> None:
    if contracts := getattr(sender._meta, "cache_contracts", None):
        register(sender, contracts)
