"""``Model.cached.name`` for a counter: adding, and reading the total."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from decimal import Decimal
from typing import Any

from asgiref.sync import sync_to_async

from ..contracts import registry
from ..exceptions import InvalidKey
from . import steps
from .adding import BoundCounter
from .contract import CounterContract, counters
from .reading import TotalsRead


class Counter:
    def __init__(self, resolve: Callable[[], CounterContract]) -> None:
        self._resolve = resolve
        self._resolved: tuple[int, CounterContract] | None = None

    @property
    def contract(self) -> CounterContract:
        if self._resolved is None or self._resolved[0] != registry.revision:
            asked = self._resolve()
            # A proxy inherits a counter under a label of its own, which nobody would fold.
            declared = (
                each
                for each in counters().values()
                if each.declaration is asked.declaration and each.field is asked.field
            )
            self._resolved = registry.revision, next(declared, asked)
        return self._resolved[1]

    def add(self, pk: Any, amount: int | Decimal = 1) -> None:
        """Add to one row's count, if the current transaction commits. It locks no row."""
        contract = self.contract
        key, units = contract.identify((pk,)), contract.to_units(amount)
        BoundCounter(contract).add(*key, units)

    def get(self, pk: Any) -> Any:
        """The column plus what is waiting. Raises ``DoesNotExist`` without such a row."""
        for total in self.get_many([pk]).values():
            return total
        model: Any = self._resolve().model
        raise model.DoesNotExist(f"{model._meta.object_name} matching query does not exist.")

    def get_many(self, pks: Iterable[Any]) -> dict[Any, Any]:
        """Totals by primary key, in the order given. Rows that don't exist are left out."""
        contract = self.contract
        if isinstance(pks, str | bytes) or not isinstance(pks, Iterable):
            raise InvalidKey(f"{contract.label}: get_many() takes a list of primary keys.")
        found = TotalsRead(contract).read(dict(contract.identify((pk,)) for pk in pks))
        return {steps.as_pk(key): contract.from_units(units) for key, units in found.items()}

    async def aadd(self, pk: Any, amount: int | Decimal = 1) -> None:
        await sync_to_async(self.add)(pk, amount)

    async def aget(self, pk: Any) -> Any:
        return await sync_to_async(self.get)(pk)

    async def aget_many(self, pks: Iterable[Any]) -> dict[Any, Any]:
        return await sync_to_async(self.get_many)(pks)
