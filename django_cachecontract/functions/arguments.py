"""Turns a call's arguments into a key that is equal only if the function can't tell them apart."""

from __future__ import annotations

from collections.abc import Container, Mapping, Set
from copy import copy
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from enum import Enum
from functools import cache
from hashlib import blake2b
from types import FunctionType, MemberDescriptorType, MethodType
from typing import Any
from uuid import UUID
from weakref import ReferenceType

from django.db.models import Field, Model
from django.utils.datastructures import MultiValueDict
from django.utils.functional import LazyObject, Promise

from ..compat.interrupts import is_interruption
from ..compat.relations import ORM_OBJECTS, loaded_relations, own_attributes, parts_of_orm_object
from ..contracts.keys import AnyField, stable_identity
from ..exceptions import InvalidKey

MAX_DEPTH = 32
MAX_VALUES = 100_000
#: The ``repr()`` of these says all that there is to say of them, in any process.
_SPELLED_BY_REPR = frozenset({type(None), bool, int, float, str, Decimal, UUID, date, timedelta})
#: The contract, the argument, and the attributes that lead from it to a value.
Where = tuple[str, ...]


class UnkeyableInstance(Exception):
    """Something that was left on an instance has no identity. That isn't the caller's mistake."""


def digest(
    label: str, setting: object, arguments: Mapping[str, object], left_out: Container[int] = ()
) -> bytes:
    """Stands for the arguments, which may be large or private and are not kept.

    ``setting`` is whatever else decides the result. ``left_out`` names values by their id().
    """
    spelled: list[object] = [setting]
    speller = None
    for name, value in arguments.items():
        if type(value) not in _SPELLED_BY_REPR:
            speller = speller or _Speller(left_out)
            value = speller.spell(value, (label, name), 0)
        spelled += name, value
    return blake2b(ascii(spelled).encode(), digest_size=16).digest()


class _Speller:
    def __init__(self, left_out: Container[int]) -> None:
        self._left_out = left_out
        self._room = MAX_VALUES
        # Holding each object keeps its id() from being used again.
        self._seen: dict[int, tuple[int, object]] = {}

    def spell(self, value: Any, what: Where, depth: int, *, held: bool = False) -> object:
        """``held`` says that the value was found on an instance, not passed by the caller."""
        self._room -= 1
        if self._room < 0 or depth > MAX_DEPTH:
            raise InvalidKey(
                f"{_describe(what)} holds over {MAX_VALUES} values or {MAX_DEPTH} levels."
            )
        if type(value) in _SPELLED_BY_REPR:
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
        if isinstance(value, Model):
            if not held:
                _require_saved(value, what)
            return kind, self._again(value) or self._instance(value, what, depth)
        if held and (parts := _parts_of(value)) is not None:
            return kind, self._again(value) or self._attributes(parts, what, depth)
        if isinstance(value, dict | list | tuple | set | frozenset):
            items = [self.spell(item, what, depth, held=held) for item in _items(value)]
            content: object = sorted(items, key=ascii) if isinstance(value, Set) else items
        else:
            zone = str(getattr(value, "tzinfo", "")), getattr(value, "fold", 0)
            content = stable_identity(value, _describe(what)), zone
        extras = {} if isinstance(value, Enum) else getattr(value, "__dict__", {})
        return kind, content, self._attributes(extras, what, depth)

    def _again(self, value: object) -> object:
        """What stands for an object that has been met before. None the first time."""
        if id(value) in self._seen:
            return ("again", self._seen[id(value)][0])
        self._seen[id(value)] = (len(self._seen), value)
        return None

    def _instance(self, instance: Model, what: Where, depth: int) -> object:
        """By what it holds. Its primary key alone would let an outdated copy fill the cache."""
        held, columns = own_attributes(instance), []
        try:
            for attname, field in _fields_of(type(instance)):
                value = held.pop(attname, ...)  # An ellipsis stands for a deferred column.
                kind = type(value)
                if kind is datetime and value.tzinfo is UTC:
                    value = (value.isoformat(),)
                elif kind not in _SPELLED_BY_REPR and value is not ...:
                    value = [field.value_to_string(instance)]
                columns.append(value)
            # The rest may be annotations, cached properties, or a package's field tracker.
            held.update(loaded_relations(instance))
            return (
                instance._state.db,
                _names_of(type(instance)),
                columns,
                held and self._attributes(held, what, depth),
            )
        except UnkeyableInstance:
            raise
        except InvalidKey as error:
            raise UnkeyableInstance(str(error)) from error
        except Exception as error:  # Looking at other people's objects runs their code.
            if is_interruption(error):
                raise
            raise UnkeyableInstance(f"{_describe(what)} raised {type(error).__name__}.") from error

    def _attributes(self, held: Mapping[str, object], what: Where, depth: int) -> object:
        return [
            (name, self.spell(held[name], (*what, name), depth, held=True)) for name in sorted(held)
        ]


def _describe(where: Where) -> str:
    label, argument, *attributes = where
    return f"{label}'s argument {argument!r}" + "".join(f", in {name}," for name in attributes)


def _require_saved(instance: Model, where: Where) -> None:
    if instance.pk is None:
        raise InvalidKey(f"{_describe(where)} is an unsaved {instance._meta.label}.")


@cache
def _fields_of(model: type[Model]) -> list[tuple[str, AnyField]]:
    return [(field.attname, field) for field in model._meta.concrete_fields]


@cache
def _names_of(model: type[Model]) -> str:
    """Tells apart releases whose columns differ."""
    return blake2b(
        ascii([name for name, _ in _fields_of(model)]).encode(), digest_size=4
    ).hexdigest()


def _name(kind: type | FunctionType) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _parts_of(value: Any) -> dict[str, object] | None:
    """All that an object on an instance is made of, or None if that can't be seen."""
    if isinstance(value, Field):
        return {"field": str(value)} if hasattr(value, "model") else None
    if isinstance(value, ORM_OBJECTS):
        return parts_of_orm_object(value)
    if isinstance(value, ReferenceType):
        return {"target": value()}
    if isinstance(value, MethodType):
        return {"self": value.__self__, "function": value.__func__}
    if isinstance(value, FunctionType):
        return None if "<" in value.__qualname__ else {"name": _name(value)}
    kind: Any = type(value)
    if kind is object or kind.__new__ is not object.__new__:
        return None  # A base that is written in C may hold more than the attributes show.
    slots = {
        name: getattr(value, name)
        for base in kind.__mro__
        for name, member in vars(base).items()
        if isinstance(member, MemberDescriptorType) and hasattr(value, name)
    }
    return {**getattr(value, "__dict__", {}), **slots}


def _items(container: Any) -> Any:
    if isinstance(container, MultiValueDict):  # Its items() has only the last value of each.
        return container.lists()
    return container.items() if isinstance(container, dict) else container
