"""Turns the values that callers give into one spelling per key."""

import re
from datetime import UTC, datetime
from decimal import Decimal
from enum import Enum
from typing import Any, TypeAlias
from uuid import UUID

from django.core.exceptions import ValidationError
from django.db import models
from django.utils.functional import Promise

from ..exceptions import InvalidKey

AnyField: TypeAlias = "models.Field[Any, Any]"
MAX_KEY_LENGTH = 4096
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")


def stored_as(field: AnyField) -> AnyField:
    """The field that decides how this one's values are stored: a foreign key's target, say."""
    while True:
        if isinstance(field, models.ForeignKey):
            field = field.target_field
        elif isinstance(field, models.GeneratedField):
            field = field.output_field  # type: ignore[assignment]
        else:
            return field


class KeyField:
    """One position of a key, or the tenant."""

    def __init__(self, field: AnyField, label: str) -> None:
        self.field = field
        self.label = label
        self.target = stored_as(field)
        self.is_built_in = type(self.target).__module__.startswith("django.")
        #: Values of this type need no normalising.
        self.clean_type: type | None = None
        if self.is_built_in and isinstance(self.target, models.IntegerField):
            self.clean_type = int

    def normalise(self, value: Any) -> Any:
        if type(value) is self.clean_type:
            return value
        if isinstance(value, models.Model):
            value = self._value_of(value)
        elif isinstance(value, Enum):
            value = value.value
        if value is None:
            if self.field.null:
                return None
            raise self._invalid("None")
        if isinstance(value, str | Promise):
            value = str.__str__(str(value))  # Not a subclass, such as SafeString.
            if len(value) > MAX_KEY_LENGTH or _UNSTORABLE.search(value):
                raise self._invalid(f"text that is unstorable or over {MAX_KEY_LENGTH} characters")
        try:
            return self._convert(value)
        except (ValidationError, ValueError, TypeError, ArithmeticError):
            # The value stays out of the message, which may end up in a log.
            raise self._invalid(f"this {type(value).__name__}") from None

    def plain(self, clean: Any) -> int | str | None:
        """A normalised value as a number or as text."""
        if clean is None or type(clean) in (int, str):
            return clean  # type: ignore[no-any-return]
        prepared = self.target.get_prep_value(clean)
        return repr(bytes(prepared)) if isinstance(prepared, bytes | memoryview) else str(prepared)

    def _convert(self, value: Any) -> Any:
        target = self.target
        if isinstance(value, bool) and not isinstance(target, models.BooleanField):
            raise TypeError
        if isinstance(target, models.BooleanField) and isinstance(value, str):
            value = value.strip().capitalize()
        try:
            clean = target.to_python(value)
        except (ValidationError, TypeError):
            if self.is_built_in:
                raise
            # A custom field may wrap its values on loading, and unwrap them only for a query.
            value = target.get_prep_value(value)
            clean = target.to_python(value)
        if isinstance(target, models.CharField | models.TextField):
            # to_python() would take anything, by its str().
            if type(clean) is str and not isinstance(value, str | int | UUID):
                raise TypeError
        elif isinstance(target, models.IntegerField) and type(clean) is int:
            if clean != value and not isinstance(value, str):  # int() would cut 1.5 down to 1.
                raise ValueError
        elif isinstance(clean, datetime):
            clean = target.get_prep_value(clean)
            clean = clean.astimezone(UTC) if clean.tzinfo else clean
        elif isinstance(clean, Decimal):
            clean = Decimal(f"{clean:f}".rstrip("0").rstrip(".")) if clean % 1 else clean // 1
        hash(clean)
        return clean

    def _value_of(self, instance: models.Model) -> Any:
        field = self.field
        if field.related_model and isinstance(instance, concrete(field.related_model)):
            value = getattr(instance, field.target_field.attname)  # type: ignore[attr-defined]
        elif field.primary_key and isinstance(instance, concrete(field.model)):
            value = getattr(instance, field.attname)
        else:
            raise self._invalid(f"a {instance._meta.label} instance")
        if value is None:
            raise self._invalid(f"an unsaved {instance._meta.label}")
        return value

    def _invalid(self, what: str) -> InvalidKey:
        kind = type(self.target).__name__
        return InvalidKey(f"{self.label}: {self.field.name!r} ({kind}) can't be {what}.")


def concrete(model: Any) -> type[models.Model]:
    found: type[models.Model] = model._meta.concrete_model
    return found


def stable_identity(value: object, what: str) -> str:
    """Text that is the same in every process for equal values, and differs for others."""
    if isinstance(value, models.Model):
        if value.pk is None:
            raise InvalidKey(f"{what} is an unsaved {value._meta.label}.")
        return ascii((value._meta.label, value._state.db, stable_identity(value.pk, what)))
    if isinstance(value, Enum):
        return stable_identity(value.value, what)
    if isinstance(value, list | tuple):
        return ascii([stable_identity(item, what) for item in value])
    if isinstance(value, set | frozenset):
        return "set" + ascii(sorted(stable_identity(item, what) for item in value))
    if isinstance(value, str | Promise):
        return ascii(str(value))
    if value is None or type(value).__module__ in {"datetime", "decimal", "uuid"}:
        return f"{type(value).__name__}:{value}"
    if isinstance(value, int | float | bytes):
        return ascii(value)
    raise InvalidKey(
        f"{what} is a {type(value).__name__}, which has no stable identity. "
        "Use text, numbers, dates, UUIDs, saved instances, or tuples of those."
    )
