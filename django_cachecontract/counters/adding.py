"""Finds where a count belongs, and sends an add there: to a step, or to Redis."""

from __future__ import annotations

import logging
from collections.abc import Hashable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from cachebox import LRUCache
from django import db
from django.db import router
from django.db.models import F, QuerySet
from django.db.models.functions import Coalesce

from ..backends import memory
from ..backends.redis.client import redis_client
from ..compat.commit_hooks import first_hook
from ..conf import on_reset
from ..context import active_tenant, bypass, current_scope, next_sequence
from ..exceptions import TenantRequired
from ..freshness.database import open_database
from ..models import Switch
from ..models.counters import CounterStep
from ..planning.dependency_keys import canonical, digest_of
from ..planning.tables import table_name
from ..planning.watches import Watch
from . import steps
from .buffer import Buffer
from .contract import CounterContract
from .schemas import can_return_to_schema
from .totals import totals

logger = logging.getLogger("django_cachecontract")

Key = tuple[Any, ...]
#: How rows spell the keys that they were asked for by.
_stored_keys: LRUCache[Hashable, Key] = LRUCache(10_000)
on_reset(_stored_keys.clear)
memory.on_clear.append(_stored_keys.clear)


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

    def row(self, key: Key, key_id: Key) -> Row:
        contract, database = self.contract, self.database
        if str in map(type, key):
            key_id = self._as_stored(key, key_id)
        address = steps.Address(self.schema, canonical(self.tenant), key_id, contract.places)
        return Row(database.alias, database.identity, contract.label, address.encode())

    def _as_stored(self, key: Key, key_id: Key) -> Key:
        """Where the database ignores case or accents, a row's adds must still share an address."""
        contract, database, state = self.contract, self.database, self.state
        if state.connection.vendor == "sqlite" and state.is_open and not state.pending:
            return key_id  # A read would forfeit waiting for the write lock.
        if all(database.has_one_spelling(state, part.field) for part in contract.key_fields):
            return key_id
        asked = (database.identity, self.schema, contract.label, key_id)
        if (stored := _stored_keys.get(asked)) is None:
            rows: QuerySet[Any] = QuerySet(contract.model, using=database.alias)
            with state.untracked(), bypass():
                if not (found := steps.find_rows(contract, rows, [key]).get(key)):
                    return key_id
            stored = _stored_keys[asked] = contract.identify((found[0],))[1]
        return stored

    def tenants_rows(self) -> QuerySet[Any]:
        contract = self.contract
        rows: QuerySet[Any] = QuerySet(contract.model, using=self.database.alias)
        return rows.filter(**{contract.tenant_lookup: self.tenant}) if contract.scoped else rows

    def add(self, key: Key, key_id: Key, units: int) -> None:
        contract, state = self.contract, self.state
        if not self.has_queue:
            return add_to_column(contract, self.tenants_rows().filter(pk=steps.as_pk(key)), units)
        row, began = self.row(key, key_id), next_sequence()
        may_wait = contract.max_loss and redis_client() and self.is_switched_on
        if not state.is_open:
            (self.send if may_wait else self._write)(row.address, units)
            totals().note_add(row, units, began)
        elif self.database.will_run_commit_hooks(state):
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
