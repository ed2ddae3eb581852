"""``Model.cached.name`` for a counter: adding, and reading the total."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import lru_cache
from typing import Any, NamedTuple

from asgiref.sync import sync_to_async
from django import db
from django.db import router
from django.db.models import F, QuerySet, Subquery, Value
from django.db.models.functions import Coalesce

from .. import clock, tallies
from ..backends.connection_state import Sight
from ..backends.redis.client import redis_client
from ..compat.commit_hooks import first_hook, first_hooks, will_run_hooks
from ..context import active_tenant, bypass, bypassing, current_scope, next_sequence
from ..contracts import registry
from ..exceptions import InvalidKey, TenantRequired
from ..freshness.database import open_database
from ..models import Switch
from ..models.counters import CounterProgress, CounterStep
from ..planning.dependency_keys import EVERYTHING, canonical, digest_of, purge_key
from ..planning.tables import table_name
from ..planning.watches import Watch
from ..reads.outcomes import Reason
from ..reads.source import computing
from . import steps
from .buffer import Buffer
from .contract import CounterContract, counters
from .schemas import can_return_to_schema
from .totals import Slot, Total, totals

logger = logging.getLogger("django_cachecontract")

Key = tuple[Any, ...]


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
        model = self._resolve().model
        raise model.DoesNotExist(f"{model._meta.object_name} matching query does not exist.")

    def get_many(self, pks: Iterable[Any]) -> dict[Any, Any]:
        """Totals by primary key, in the order given. Rows that don't exist are left out."""
        contract = self.contract
        if isinstance(pks, str | bytes) or not isinstance(pks, Iterable):
            raise InvalidKey(f"{contract.label}: get_many() takes a list of primary keys.")
        found = BoundCounter(contract).read(dict(contract.identify((pk,)) for pk in pks))
        return {steps.as_pk(key): contract.from_units(units) for key, units in found.items()}

    async def aadd(self, pk: Any, amount: int | Decimal = 1) -> None:
        await sync_to_async(self.add)(pk, amount)

    async def aget(self, pk: Any) -> Any:
        return await sync_to_async(self.get)(pk)

    async def aget_many(self, pks: Iterable[Any]) -> dict[Any, Any]:
        return await sync_to_async(self.get_many)(pks)


class Row(NamedTuple):
    """One counted row, among all of this process's databases and counters."""

    alias: str
    identity: str | None
    label: str
    address: str


@dataclass(slots=True)
class UncommittedAdd:
    counter: BoundCounter
    #: Until this sequence number, at least, only its own transaction could see it.
    began: int
    #: Units that are steps already, and units that go to Redis after the commit.
    written: int = 0
    held: int = 0


class AfterCommit(dict[Row, UncommittedAdd]):
    """The adds of one transaction, or of one savepoint in it."""

    def __call__(self) -> None:
        for row, add in self.items():
            try:
                add.counter.send(row.address, add.held)
            except db.Error:  # The caller's work has committed, and must not seem to have failed.
                logger.exception("An add to %s is lost: Redis and the database failed.", row.label)
            totals().note_add(row, add.written + add.held, add.began)


class BoundCounter:
    """A counter for the current tenant, on the current connection."""

    def __init__(self, contract: CounterContract) -> None:
        self.contract = contract
        self.tenant = active_tenant() if contract.scoped else None
        if contract.scoped and self.tenant is None:
            raise TenantRequired(
                f"{contract.label} counts tenant data, and there is no tenant. Use it inside "
                "tenant(...), or in a request for which CACHECONTRACT['TENANT_RESOLVER'] finds one."
            )
        self.database, self.state = database, state = open_database(contract.alias)
        vendor = state.connection.vendor
        # On SQLite, a read before a transaction's first write forfeits waiting for the lock.
        if not (vendor == "sqlite" and state.is_open):
            database.refresh(state)
        table = database.table(state, watch_of(contract).table) if vendor == "postgresql" else None
        self.schema = table.schema if table else ""
        #: Without a queue, or where a worker might not see the row, an add is a plain UPDATE.
        self.has_queue = (
            state.supported
            and not (table and table.row_security)
            and (vendor != "postgresql" or can_return_to_schema(state))
            and (not router.routers or router.allow_migrate_model(database.alias, CounterStep))
        )

    @property
    def is_switched_on(self) -> bool:
        switches = self.database.catalog.switches
        on = (Switch.Mode.ON, 100)
        return all(switches.get(name, on) == on for name in (Switch.ALL, self.contract.label))

    def _row(self, key_id: Key) -> Row:
        contract, database = self.contract, self.database
        address = steps.Address(self.schema, canonical(self.tenant), key_id, contract.places)
        return Row(database.alias, database.identity, contract.label, address.encode())

    def _tenants_rows(self) -> QuerySet[Any]:
        contract = self.contract
        rows: QuerySet[Any] = QuerySet(contract.model, using=self.database.alias)
        return rows.filter(**{contract.tenant_lookup: self.tenant}) if contract.scoped else rows

    def add(self, key: Key, key_id: Key, units: int) -> None:
        contract, state = self.contract, self.state
        if not self.has_queue:
            return add_to_column(contract, self._tenants_rows().filter(pk=steps.as_pk(key)), units)
        row, began = self._row(key_id), next_sequence()
        may_wait = contract.max_loss and redis_client() and self.is_switched_on
        if not state.is_open:
            (self.send if may_wait else self._write)(row.address, units)
            totals().note_add(row, units, began)
        elif will_run_hooks(state.connection):
            if not may_wait:
                self._write(row.address, units)
            adds = first_hook(state.connection, AfterCommit)
            add = adds.setdefault(row, UncommittedAdd(self, began))
            add.held += units if may_wait else 0
            add.written += 0 if may_wait else units
        else:  # Nothing will say when this commits, so the scope reads the database from now on.
            self._write(row.address, units)
            totals().forget(row)
            if scope := current_scope.get():
                scope.note_written([digest_of(*row)])
        return None

    def _write(self, address: str, units: int) -> None:
        steps.append(self.database, self.state, self.contract.label, [(address, units)])

    def send(self, address: str, units: int) -> None:
        """To Redis, or else to the database."""
        database, state, contract = self.database, self.state, self.contract
        buffer = Buffer.of(database, state, contract.label) if units else None
        if not (buffer and buffer.add(database, state, contract, address, units)):
            self._write(address, units)

    def read(self, keys: dict[Key, Key]) -> dict[Key, int]:
        """Units by key. ``keys`` has each key's id."""
        contract, state, scope = self.contract, self.state, current_scope.get()
        if scope and scope.observer:
            is_partitioned = state.schema != "" or self.database.alias != db.DEFAULT_DB_ALIAS
            scope.observer.contract_used(contract, self.tenant, is_partitioned)
        if enclosing := computing.get():
            enclosing.refuse(Reason.UNWATCHED_TABLE)  # No add invalidates anything.
        rows = {key: self._row(key_id) for key, key_id in keys.items()}
        hooks = first_hooks(state.connection, AfterCommit)
        own = {key: [adds[row] for adds in hooks if row in adds] for key, row in rows.items()}
        may_cache = (
            self.has_queue
            and self.database.identity
            and self.is_switched_on
            and not bypassing.get()
            and (not state.is_open or will_run_hooks(state.connection))
        )
        slots = {key: totals().slot(row) for key, row in rows.items()} if may_cache else {}
        found = {key: u for key, slot in slots.items() if (u := self._hit(slot)) is not None}
        counts = tallies.of(contract.label)
        counts.process += len(found)
        counts.miss += len(slots) - len(found)
        counts.bypass += len(rows) - len(slots)
        for some in steps.chunks([key for key in rows if key not in found]):
            snapshot = state.began if state.sight() is Sight.OLD else None
            when, began = clock.now(), next_sequence()
            if snapshot:
                when, began = snapshot.time, snapshot.sequence
            loaded = self._load({key: rows[key].address for key in some})
            ended = next_sequence()
            for key, units in loaded.items():
                found[key] = units - sum(add.written for add in own[key])
                for add in own[key]:
                    add.began = next_sequence()
                if key in slots and not state.is_behind:
                    depends = self._dependency_keys(key, keys[key], rows[key])
                    if state.dependency_keys.isdisjoint(depends):
                        total = Total(found[key], when + contract.max_stale, depends, began, ended)
                        totals().replace(slots[key], None, total)
        return {
            key: found[key] + sum(add.written + add.held for add in own[key])
            for key in rows
            if key in found
        }

    def _hit(self, slot: Slot) -> int | None:
        if (total := slot.total) is None:
            return None
        heard, scope = self.database.follower.invalidations, current_scope.get()
        if clock.now() >= total.expires or not heard.spared(total.dependency_keys, total.began):
            totals().replace(slot, total, None)
            return None
        if scope and scope.wrote_any(total.dependency_keys[:1]):
            return None
        while scope and scope.parent:
            scope = scope.parent
        may_lack_own_add = slot.unsure > max(total.began, scope.sequence if scope else 0)
        if may_lack_own_add or not self.state.dependency_keys.isdisjoint(total.dependency_keys):
            return None
        return total.units

    def _dependency_keys(self, key: Key, key_id: Key, row: Row) -> list[bytes]:
        contract, tenant, watch = self.contract, self.tenant, watch_of(self.contract)
        values = [
            canonical(part.target.get_db_prep_value(value, self.state.connection))
            for part, value in zip(contract.key_fields, key, strict=True)
        ]
        return [
            digest_of(*row),
            *(watch.key(), watch.key(values[:1]), watch.key(values)),
            *(EVERYTHING, purge_key(contract.label), purge_key(None, tenant)),
            *(purge_key(contract.label, tenant), purge_key(contract.label, tenant, key_id)),
        ]

    def _load(self, addresses: dict[Key, str]) -> dict[Key, int]:
        """The column, the steps and Redis, with each add in exactly one of them."""
        contract, database, state = self.contract, self.database, self.state
        label, keys = contract.label, [*addresses]
        if not self.has_queue:
            return {key: units for key, (units, _) in self._columns(keys, Value(0)).items()}
        # Redis comes first: a buffer that is saved meanwhile is then known by its id.
        buffer = Buffer.of(database, state, label) if contract.max_loss else None
        buffered = buffer.read([*addresses.values()]) if buffer else {}
        digests = [steps.digest(label, address) for address in addresses.values()]
        folds = Subquery(CounterProgress.objects.filter(pk=label).values("folds"))
        while True:
            waiting = steps.waiting(database, state, label, digests)
            columns = self._columns(keys, folds)
            if all((seen or 0) == waiting.folds for _, seen in columns.values()):
                break
        unsaved = [amounts for id, amounts in buffered.items() if id > waiting.saved_through]
        return {
            key: columns[key][0] + waiting.units.get(digest, 0) + sum(a[place] for a in unsaved)
            for place, (key, digest) in enumerate(zip(keys, digests, strict=True))
            if key in columns
        }

    def _columns(self, keys: Sequence[Key], also: Any) -> dict[Key, tuple[int, Any]]:
        contract = self.contract
        with bypass():
            rows = steps.find_rows(contract, self._tenants_rows(), keys, contract.field.name, also)
        scale = 10**contract.places
        return {
            key: (int((row[1] or 0) * scale), row[2]) for key, row in rows.items() if key in keys
        }


def add_to_column(contract: CounterContract, rows: QuerySet[Any], units: int) -> None:
    field, amount = contract.field, contract.from_units(units)
    current = Coalesce(field.name, contract.from_units(0)) if field.null else F(field.name)
    rows.update(**{field.name: current + amount})


@lru_cache(maxsize=1_000)
def watch_of(contract: CounterContract) -> Watch:
    """Has writers report on the counted column, so that a total doesn't outlive a reset."""
    meta = contract.field.model._meta
    read = [
        contract.field,
        *(step for step in contract.tenant_steps[:1] if step.model is meta.model),
    ]
    return Watch(
        table_name(meta.db_table),
        tuple(str(key.column).lower() for key in meta.pk_fields),
        tuple(sorted(str(field.column).lower() for field in [*read, *meta.pk_fields])),
    )
