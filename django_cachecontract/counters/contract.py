"""A counter as users declare it, and its validated terms."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from decimal import MAX_PREC, Context, Decimal
from functools import lru_cache
from typing import Any

from django.db import models
from django.db.models import Model

from ..contracts import registry
from ..contracts.declarations import Declaration, Duration
from ..contracts.keys import KeyField, stored_as
from ..contracts.table_contract import TableContract
from ..exceptions import InvalidKey

#: The largest add, in units of the column's last place. Thousands of them fit in 64 bits.
MAX_STEP = 10**15
#: The thread's own context rounds, to 28 digits or to whatever the application has set.
_EXACT = Context(prec=MAX_PREC)
_FOR_ENTRIES = (
    *("ttl", "negative_ttl", "max_bytes", "vary", "depends", "check_every"),
    *("stale_if_error", "stale_while_revalidate", "refresh_ahead"),
)


@dataclass(frozen=True, kw_only=True, eq=False)
class BufferedCounter(Declaration):
    """A numeric column that is added to without locking its row."""

    field: str = ""
    #: Lets adds wait in Redis. If Redis is lost, so are this many seconds of them at most.
    max_loss: Duration | None = None


class CounterContract(TableContract):
    has_entries = False
    ignored_defaults = frozenset({*_FOR_ENTRIES, "max_loss"})

    def __init__(self, model: type[Model], declaration: BufferedCounter) -> None:
        super().__init__(model, declaration)
        for term in _FOR_ENTRIES:
            if getattr(declaration, term):
                raise self.mistake("E005", f"has {term}, which no counter takes", "Remove it.")
        self.field = field = self.column(model, declaration.field or declaration.name, "field")
        self.is_decimal = isinstance(field, models.DecimalField)
        is_number = self.is_decimal or isinstance(field, models.IntegerField)
        if not is_number or field in (*model._meta.pk_fields, self.tenant_column):
            hint = (
                "Name an integer or decimal field that is neither the primary key nor the tenant."
            )
            raise self.mistake("E001", f"can't count in {field.name!r}", hint)
        self.key_fields = [KeyField(key, self.label) for key in model._meta.pk_fields]
        shares_key = stored_as(field.model._meta.pk_fields[0]) is self.key_fields[0].target
        if not shares_key or any(isinstance(k.target, models.BinaryField) for k in self.key_fields):
            hint = "Declare it on the model that defines the field, whose key can't be binary."
            raise self.mistake("E001", f"can't find {field.name!r} by this primary key", hint)
        self.places: int = getattr(field, "decimal_places", 0) or 0
        self.max_loss = 0.0 if declaration.max_loss == 0 else self._number("max_loss", 0)
        if self.max_loss:
            self.guard_access_data()
        if self.max_loss and self.is_decimal and not self.approved_by:
            what = "may lose part of a decimal amount, and nobody approved that"
            raise self.mistake("E008", what, "Remove max_loss. If it isn't money, set approved_by.")

    def identify(self, key: tuple[Any, ...]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        fields = self.key_fields
        if len(key) == 1 and isinstance(key[0], self.model._meta.concrete_model or self.model):
            key = (key[0].pk,)
        if len(key) == 1 and isinstance(key[0], tuple | list):
            key = tuple(key[0])
        if len(key) != len(fields):
            names = ", ".join(part.field.name for part in fields)
            raise InvalidKey(f"{self.label} is keyed by ({names}), but got {len(key)} value(s).")
        key = tuple([part.normalise(value) for part, value in zip(fields, key, strict=True)])
        return key, tuple([part.plain(value) for part, value in zip(fields, key, strict=True)])

    def to_units(self, amount: Any) -> int:
        """A number, as a whole count of the column's last decimal place."""
        if type(amount) is int and abs(scaled := amount * 10**self.places) <= MAX_STEP:
            return int(scaled)
        limit = self.from_units(MAX_STEP)
        with suppress(ArithmeticError):
            exact = Decimal(str(amount))
            if (
                exact.copy_abs() <= limit
                and self.from_units(units := self.units_in(exact)) == exact
            ):
                return units
        kind = f"a number of at most {self.places} places" if self.places else "a whole number"
        raise ValueError(f"{self.label} adds {kind} within ±{limit:,}, and not {amount!r:.40}.")

    def units_in(self, value: int | Decimal | None) -> int:
        """What the column holds, in units. NULL counts as zero."""
        return int(Decimal(value or 0).scaleb(self.places, _EXACT))

    def from_units(self, units: int) -> Any:
        return Decimal(f"{units}E-{self.places}") if self.is_decimal else units


registry.kinds[BufferedCounter] = registry.Kind(
    CounterContract, "django_cachecontract.counters.counter.Counter"
)


def counters() -> dict[str, CounterContract]:
    """The valid counters, by label."""
    return _counters(registry.revision)


@lru_cache(maxsize=1)
def _counters(revision: int) -> dict[str, CounterContract]:
    return registry.of_kind(CounterContract)
