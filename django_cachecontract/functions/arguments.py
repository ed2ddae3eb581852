"""Turns a call's arguments into a key that is equal only if the function can't tell them apart."""

from __future__ import annotations

from collections.abc import Container, Mapping, Set
from copy import copy
from enum import Enum
from hashlib import blake2b
from typing import Any

from django.db.models import Model
from django.utils.datastructures import MultiValueDict
from django.utils.functional import LazyObject, Promise

from ..compat.relations import loaded_relations, own_attributes
from ..contracts.keys import stable_identity
from ..exceptions import InvalidKey

MAX_DEPTH = 32
MAX_VALUES = 100_000


class Digest(str):
    """Stands for the arguments, which may be large or private and are not kept."""

    __slots__ = ()


def digest(
    label: str, setting: object, arguments: Mapping[str, object], left_out: Container[int] = ()
) -> Digest:
    """``setting`` is whatever else decides the result. ``left_out`` names values by their id()."""
    speller = _Speller(left_out)
    spelled = [
        (name, speller.spell(value, f"{label}'s argument {name!r}", 0))
        for name, value in arguments.items()
    ]
    return Digest(blake2b(ascii((setting, spelled)).encode(), digest_size=16).hexdigest())


class _Speller:
    def __init__(self, left_out: Container[int]) -> None:
        self._left_out = left_out
        self._room = MAX_VALUES
        # Holding each object keeps its id() from being used again.
        self._seen: dict[int, tuple[int, object]] = {}

    def spell(self, value: Any, what: str, depth: int, *, held: bool = False) -> object:
        """``held`` says that the value was found on an instance, not passed by the caller."""
        self._room -= 1
        if self._room < 0 or depth > MAX_DEPTH:
            raise InvalidKey(f"{what} holds over {MAX_VALUES} values or {MAX_DEPTH} levels.")
        if type(value) in (int, str):
            return value
        if id(value) in self._left_out:
            return ("left out",)
        # The class matters: a template escapes a str, and doesn't escape an equal SafeString.
        # Asking for it also wakes a lazy object, whose copy is then a copy of what it wraps.
        kind, depth = _name(value.__class__), depth + 1
        if isinstance(value, LazyObject):  # Such as request.user.
            return self.spell(copy(value), what, depth, held=held)
        if isinstance(value, Promise):
            return self.spell(value + "", what, depth)
        if isinstance(value, type) and "<" not in value.__qualname__:  # A class method's `cls`.
            return ("class", _name(value))
        if kind == "django.contrib.auth.models.AnonymousUser":
            return (kind,)
        if isinstance(value, Model) or (held and _is_only_its_attributes(value)):
            return kind, self._object(value, what, depth)
        if isinstance(value, dict | list | tuple | set | frozenset):
            items = [self.spell(item, what, depth, held=held) for item in _items(value)]
            content: object = sorted(items, key=ascii) if isinstance(value, Set) else items
        else:
            zone = str(getattr(value, "tzinfo", "")), getattr(value, "fold", 0)
            content = stable_identity(value, what), zone
        extras = {} if isinstance(value, Enum) else getattr(value, "__dict__", {})
        return kind, content, self._attributes(extras, what, depth)

    def _object(self, value: object, what: str, depth: int) -> object:
        if id(value) in self._seen:
            return ("again", self._seen[id(value)][0])
        self._seen[id(value)] = (len(self._seen), value)
        if isinstance(value, Model):
            return self._instance(value, what, depth)
        return self._attributes(vars(value), what, depth)

    def _instance(self, instance: Model, what: str, depth: int) -> object:
        """By what it holds. Its primary key alone would let an outdated copy fill the cache."""
        identity, held = stable_identity(instance, what), dict(instance.__dict__)
        columns = []
        for field in instance._meta.concrete_fields:
            if field.attname in held:
                value = held.pop(field.attname)
                plain = value is None or type(value) in (int, str, bool)
                columns.append(
                    (field.attname, value if plain else [field.value_to_string(instance)])
                )
        # What is left may be annotations, or what a package keeps there, such as a field tracker.
        extras = own_attributes(held) | loaded_relations(instance)
        return identity, columns, self._attributes(extras, what, depth)

    def _attributes(self, held: Mapping[str, object], what: str, depth: int) -> object:
        return [
            (name, self.spell(held[name], f"{what}, in {name},", depth, held=True))
            for name in sorted(held)
        ]


def _name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _is_only_its_attributes(value: object) -> bool:
    """Whether ``vars()`` shows all of it: it has no slots, and no base that is written in C."""
    kind = type(value)
    return (
        kind.__new__ is object.__new__
        and hasattr(value, "__dict__")
        and not any(vars(base).get("__slots__") for base in kind.__mro__)
    )


def _items(container: Any) -> Any:
    if isinstance(container, MultiValueDict):  # Its items() has only the last value of each.
        return container.lists()
    return container.items() if isinstance(container, dict) else container
