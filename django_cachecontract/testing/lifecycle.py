"""Takes a row through its life, and compares a contract with the database at each step."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from copy import copy
from datetime import date, timedelta
from decimal import Decimal
from typing import Any

from django.db import DataError, IntegrityError, router, transaction
from django.db.models import Model, QuerySet

from ..context import scope, tenant
from ..contracts.keys import AnyField
from ..contracts.model_contract import ModelContract
from ..planning.plans import Key, rows_of
from ..reads.reader import reader_for
from .assertions import MISSES, capture_reads, count_of, describe
from .targets import contract_of


def check_contract(
    contract: object, factory: Callable[..., Model], *, other: Mapping[str, Any] | None = None
) -> list[str]:
    """Fail unless the contract caches, and agrees with the ORM after every kind of write.

    ``factory`` saves a row for a new tenant on each call. If it doesn't, ``other`` holds the
    arguments that give it a second tenant. Returns the steps that were checked.
    """
    __tracebackhide__ = True
    terms = contract_of(contract)
    if not isinstance(terms, ModelContract):
        raise TypeError(f"check_contract() needs a model's contract, and {terms.label} isn't one.")
    life = _Life(terms)
    row, neighbour, donor = (life.make(factory, given) for given in (None, other, None))
    if len({row.pk, neighbour.pk, donor.pk}) < 3:
        raise ValueError("The factory must make a new row on each call, but it gave one again.")
    if terms.scoped and life.tenant_of(row) == life.tenant_of(neighbour):
        raise ValueError(
            f"{terms.label} must be checked across two tenants, but the factory gave one. "
            "Pass other={...} with the arguments that choose another."
        )
    life.compare("the rows were made")
    # With the donor gone, its unique values are free to take.
    life.delete(donor, "delete another row")
    life.change_each_column(row, donor)
    for field in row._meta.concrete_fields:
        leads_elsewhere = field.remote_field and not field.remote_field.parent_link
        if leads_elsewhere and (related := getattr(row, field.name)):
            life.change_each_column(related, None)
    if life.delete(row, "delete"):
        life.create(row)
    life.move(row, neighbour)
    return life.steps


class _Life:
    def __init__(self, contract: ModelContract) -> None:
        self.contract, self.reader = contract, reader_for(contract)
        self.tenants: dict[object, None] = {}
        self.keys: dict[Key, None] = {}
        self.steps: list[str] = []

    def make(self, factory: Callable[..., Model], arguments: Mapping[str, Any] | None) -> Model:
        made, model = factory(**(arguments or {})), self.contract.model
        if not isinstance(made, model._meta.concrete_model or model) or made._state.adding:
            raise TypeError(f"The factory must return a saved {model._meta.label}, not {made!r}.")
        row: Model = QuerySet(model).get(pk=made.pk)
        self.watch(row)
        return row

    def tenant_of(self, row: Model) -> object:
        if not self.contract.scoped:
            return None
        reached: object = row
        for field in self.contract.tenant_path:
            reached = getattr(reached, field.name, None)
        column = self.contract.tenant_column
        return getattr(reached, column.attname if column else "pk", None)

    def watch(self, row: Model) -> None:
        """From now on, this row's key is read as each tenant."""
        if isinstance(row, self.contract.model):
            self.keys[tuple(getattr(row, p.field.attname) for p in self.contract.key_fields)] = None
            if (owner := self.tenant_of(row)) is not None or not self.contract.scoped:
                self.tenants[owner] = None

    def change_each_column(self, row: Model, donor: Model | None) -> None:
        for field in row._meta.concrete_fields:
            if field in row._meta.pk_fields or field.primary_key or field.generated:
                continue
            if field in self.contract.tenant_steps:
                continue
            old = getattr(row, field.attname)
            new = getattr(donor, field.attname, old)
            new = _another(field, old) if new == old else new
            if new != old:
                name = f"{row._meta.object_name}.{field.name}"
                if self.change(row, field, new, f"change {name}"):
                    self.change(row, field, old, f"restore {name}")

    def move(self, row: Model, neighbour: Model) -> None:
        """Each row on the way to the tenant goes over to the neighbour's, and comes back."""
        for field in self.contract.tenant_steps:
            name = row._meta.object_name
            own, other = getattr(row, field.attname), getattr(neighbour, field.attname)
            if self.change(row, field, other, f"move {name} to another tenant"):
                self.change(row, field, own, f"move {name} back")
            row, neighbour = getattr(row, field.name), getattr(neighbour, field.name)
            if row is None or neighbour is None:
                break

    def change(self, row: Model, field: AnyField, value: object, name: str) -> bool:
        changed = copy(row)
        setattr(changed, field.attname, value)
        self.watch(changed)

        def write() -> None:
            try:
                with transaction.atomic(row._state.db):
                    changed.save(update_fields=[field.name])
            except Exception:  # The model's own code needn't cope with a made-up value.
                QuerySet(type(row)).filter(pk=row.pk).update(**{field.attname: value})

        return self.step(name, write)

    def delete(self, row: Model, name: str) -> bool:
        return self.step(name, copy(row).delete)

    def create(self, row: Model) -> None:
        again = copy(row)
        # After a soft delete the row is still there, and this brings it back.
        again._state.adding = not QuerySet(type(row)).filter(pk=row.pk).exists()
        self.step("create", again.save)

    def step(self, name: str, write: Callable[[], object]) -> bool:
        """Returns False if a constraint forbids the write."""
        __tracebackhide__ = True
        self.read_all()  # A write can only be missed if there is an entry to go stale.
        try:
            with transaction.atomic(router.db_for_write(self.contract.model)):
                write()
        except (IntegrityError, DataError):
            return False
        self.compare(f"the step {name!r}")
        self.steps.append(name)
        return True

    def read_all(self) -> dict[tuple[object, Key], object]:
        found = {}
        for owner in self.tenants:
            for key in self.keys:
                with scope(), tenant(owner):
                    found[owner, key] = next(iter(self.reader.get_many([key]).values()), None)
        return found

    def compare(self, moment: str) -> None:
        __tracebackhide__ = True
        contract = self.contract
        for (owner, key), value in self.read_all().items():
            with tenant(owner):
                cached, actual = _plain(value), _plain(self.from_database(owner, key))
            if cached != actual:
                raise AssertionError(
                    f"{contract.label} is wrong after {moment}, for tenant {owner} and key {key}."
                    f"\n  cache:    {cached!r}\n  database: {actual!r}"
                )
        if not self.steps:
            self.expect_hits()

    def expect_hits(self) -> None:
        with capture_reads(self.reader) as reads:
            self.read_all()
        if count_of(reads, MISSES) == len(reads):
            raise AssertionError(f"Nothing was cached, so nothing is checked. {describe(reads[0])}")

    def from_database(self, owner: object, key: Key) -> object:
        contract = self.contract
        rows = contract.shaped(rows_of(contract, owner, key))
        rows = rows.using(router.db_for_write(contract.model))
        if contract.loader:
            return contract.loader(rows)
        return rows.first() if contract.is_row else list(rows[: contract.limit])


def _another(field: AnyField, value: Any) -> Any:
    """A different value that the column can hold, or the same one if none is obvious."""
    if field.is_relation:
        return None if field.null else value
    if field.choices:
        return next((choice for choice, _ in field.flatchoices if choice != value), value)
    if isinstance(value, bool):
        return not value
    if isinstance(value, int | float | Decimal):
        return value - 1 if value > 1 else value + 1
    if isinstance(value, date):
        return value + timedelta(days=1)
    if field.get_internal_type() in ("CharField", "SlugField", "TextField"):
        return ("y" if str(value).startswith("x") else "x") + str(value or "")[1:]
    return value


def _plain(value: object, above: tuple[object, ...] = ()) -> object:
    """Instances compare by primary key alone, so spell out their columns and joined rows."""
    if isinstance(value, Model):
        fields = value._meta.concrete_fields
        plain = {f.attname: vars(value).get(f.attname) for f in fields}
        for field in value._meta.get_fields():
            if (field.many_to_one or field.one_to_one) and field.is_cached(value):  # type: ignore[union-attr]
                related = field.get_cached_value(value)  # type: ignore[union-attr]
                if not any(related is seen for seen in above):
                    plain[field.name] = _plain(related, (*above, value))
        return plain
    if isinstance(value, list | tuple | QuerySet):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return value
