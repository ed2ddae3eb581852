"""``Model.cached.name``: the public reads, and the shortest way to a hit."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import islice
from time import perf_counter
from typing import Any, Generic, TypeVar
from weakref import WeakSet

from asgiref.sync import sync_to_async
from cachebox import LRUCache
from django import db
from django.core.exceptions import SynchronousOnlyOperation
from django.db import DEFAULT_DB_ALIAS, connections, router

from .. import tallies
from ..backends.connection_state import ConnectionState, schema_switching
from ..backends.memory import Entry
from ..conf import on_reset
from ..context import LazyTenant, Scope, bypassing, current_scope, current_tenant
from ..contracts.contract import Contract
from ..contracts.model_contract import ModelContract
from ..exceptions import InvalidContract, InvalidKey, TenantRequired
from ..freshness.catalog import MAX_AGE
from ..freshness.database import Database
from ..planning.plans import Key, Plan, QueryPlan
from . import events, lookup, vary
from .bound_contract import BoundContract, Workload
from .computed import ValueSource, computing
from .scoped_cache import CHUNK, ScopedCache
from .sources import Request, RowSource, Source

Value = TypeVar("Value")
MAX_KEYS = 1_000_000

_readers: WeakSet[Reader[Any]] = WeakSet()


class Reader(Generic[Value]):
    """Reads one contract. Each call returns the caller's own copy."""

    do_not_call_in_templates = True

    def __init__(self, resolve: Callable[[], Contract]) -> None:
        self._resolve = resolve
        self._forget()
        _readers.add(self)

    def _forget(self) -> None:
        self._contract: Contract | None = None
        self._bound: LRUCache[tuple[str, str | None], BoundContract] = LRUCache(10_000)
        self._sources: dict[Plan, tuple[Source, Workload]] = {}

    @property
    def contract(self) -> Contract:
        if self._contract is None:
            self._contract = self._resolve()
        return self._contract

    def __repr__(self) -> str:
        return f"<Reader of {self.contract.label}>"

    def get(self, *key: object) -> Value:
        """The value for a key. A ``CachedRow`` raises ``DoesNotExist`` when there is none."""
        contract = self._contract or self.contract
        both = contract.identify(key)
        scoped_cache = self._known_access(contract, True)
        entry = (
            scoped_cache.hit(both[1])
            if scoped_cache and scoped_cache.get_ready(both[1], True)
            else None
        )
        if entry and not entry.absent:
            return entry.copy()  # type: ignore[no-any-return]
        return self._only({} if entry else self._read([both]))

    def get_many(self, keys: Iterable[object]) -> dict[Any, Value]:
        """The values by key, in the order given, without the rows that don't exist."""
        return self._get_many(self._identify_all(keys))

    async def aget(self, *key: object) -> Value:
        return self._only(await self._aget_many([self.contract.identify(key)]))

    async def aget_many(self, keys: Iterable[object]) -> dict[Any, Value]:
        if hasattr(keys, "__aiter__"):  # A queryset of keys, say.
            keys = [key async for key in keys]
        return await self._aget_many(self._identify_all(keys))

    def refresh(self, keys: Iterable[object], within: float) -> None:
        """Load the keys that are missing, or that would expire within this many seconds."""
        if wanted := self._identify_all(keys):
            self.entries(wanted, refresh_within=within)

    def _only(self, found: dict[Any, Value]) -> Value:
        for value in found.values():
            return value
        contract = self.contract
        assert contract.model
        message = f"{contract.model._meta.object_name} matching {contract.label} does not exist."
        raise contract.model.DoesNotExist(message)  # type: ignore[attr-defined]

    def _identify_all(self, keys: Iterable[object]) -> list[tuple[Key, Key]]:
        contract = self.contract
        if isinstance(keys, str | bytes) or not isinstance(keys, Iterable):
            kind = type(keys).__name__
            raise InvalidKey(f"{contract.label}.get_many() takes a list of keys, not a {kind}.")
        wanted = list(map(contract.identify, zip(islice(keys, MAX_KEYS + 1))))
        if len(wanted) > MAX_KEYS:
            raise InvalidKey(f"{contract.label}.get_many() takes at most {MAX_KEYS} keys.")
        return list({both[1]: both for both in wanted}.values())

    def _get_many(self, wanted: list[tuple[Key, Key]]) -> dict[Any, Value]:
        scoped_cache = self._known_access(self.contract, True) if wanted else None
        found, missing = scoped_cache.hits(wanted, True) if scoped_cache else ({}, wanted)
        if not missing:
            return found
        return _in_order(wanted, found | self._read(missing)) if found else self._read(missing)

    async def _aget_many(self, wanted: list[tuple[Key, Key]]) -> dict[Any, Value]:
        scoped_cache = self._known_access(self.contract, False) if wanted else None
        if scoped_cache and scoped_cache.lacks_only_a_check(wanted[0][1]):
            await scoped_cache.follower.try_catching_up()
        found, missing = scoped_cache.hits(wanted, False) if scoped_cache else ({}, wanted)
        if not missing:
            return found
        return _in_order(wanted, found | await sync_to_async(self._get_many)(missing))

    def _known_access(self, contract: Contract, may_block: bool) -> ScopedCache | None:
        """The way to a hit, unless this read needs a closer look. Blocks only if it may."""
        scope, tenant = current_scope.get(), None
        if contract.scoped:
            tenant = current_tenant.get()
            if type(tenant) is LazyTenant:
                tenant = tenant.resolve() if may_block else tenant.id
            if tenant is None:
                if may_block or current_tenant.get() is None:
                    raise _no_tenant(contract)
                return None
        if bypassing.get() or events.listeners or computing.get():
            return None
        alias = DEFAULT_DB_ALIAS
        schema: str | None = ""
        varies: tuple[str, ...] = ()
        if scope is None:
            scope = Scope()
        if router.routers or contract.vary or contract.is_computed or schema_switching:
            if schema_switching and not may_block:
                return None
            try:
                alias, varies = contract.alias, vary.values(contract, scope)
            except SynchronousOnlyOperation:
                return None
            if schema_switching:
                schema = ConnectionState.of(connections[alias]).schema
        scoped_cache: ScopedCache | None = scope.scoped_caches.get(
            (self, tenant, alias, schema, varies)
        )
        if scoped_cache is None:
            bound = self._bound.get((alias, schema))
            if bound is None:
                return None
            scoped_cache = self._open(scope, bound, tenant, varies)
        return scoped_cache

    def _open(
        self, scope: Scope, bound: BoundContract, tenant: object, varies: tuple[str, ...]
    ) -> ScopedCache:
        if scope.observer:
            scope.observer.contract_used(bound.contract, tenant, bound.is_partitioned)
        scoped_cache = ScopedCache(scope, bound, tenant, varies)
        scope.scoped_caches[self, tenant, bound.database.alias, bound.schema, varies] = scoped_cache
        return scoped_cache

    def _read(self, wanted: list[tuple[Key, Key]]) -> dict[Any, Value]:
        if bypassing.get():
            return self._read_plainly([key for key, _ in wanted])
        return {
            key[0] if len(key) == 1 else key: entry.copy()
            for (key, _), entry in zip(wanted, self.entries(wanted), strict=True)
            if not entry.absent
        }

    def entries(
        self, wanted: Sequence[tuple[Key, Key]], refresh_within: float | None = None
    ) -> list[Entry]:
        scoped_cache, state = self.access()

        def rebind() -> None:
            scoped_cache.bind(self._bind(state, recheck=True))

        return lookup.read(scoped_cache, state, wanted, rebind, refresh_within=refresh_within)

    def _read_plainly(self, keys: list[Key]) -> dict[Any, Value]:
        scoped_cache, state = self.access()
        request = Request(state.connection, scoped_cache.tenant, scoped_cache.vary)
        if outer := computing.get():
            outer.unfit = "bypassed"
        found: dict[Key, Value] = {}
        began = perf_counter()
        counts, token = tallies.of(self.contract.label), computing.set(None)
        try:
            for start in range(0, len(keys), CHUNK):
                found |= scoped_cache.bound.source.read_plainly(
                    request, keys[start : start + CHUNK]
                )
        finally:
            computing.reset(token)
        seconds = perf_counter() - began
        scoped_cache.seconds += seconds
        counts.bypass += len(keys)
        counts.events["bypass:bypassed"] += len(keys)
        scoped_cache.outcomes = {*(scoped_cache.outcomes or ()), ("bypass", "bypassed")}
        for listener in events.listeners:
            listener(events.bypassed(self.contract, len(keys), seconds))
        return {key[0] if len(key) == 1 else key: value for key, value in found.items()}

    def access(self) -> tuple[ScopedCache, ConnectionState]:
        """The current scope's access for the current tenant, on this thread's connection."""
        contract, scope, tenant = self.contract, current_scope.get() or Scope(), None
        if contract.scoped:
            tenant = current_tenant.get()
            tenant = tenant.resolve() if isinstance(tenant, LazyTenant) else tenant
            if tenant is None:
                raise _no_tenant(contract)
        alias, varies = contract.alias, vary.values(contract, scope)
        state = ConnectionState.of(connections[alias])
        bound = self._bind(state, recheck=False)
        if outer := computing.get():
            outer.admit(contract, tenant, alias)
        scoped_cache: ScopedCache | None = scope.scoped_caches.get(
            (self, tenant, alias, bound.schema, varies)
        )
        if scoped_cache is None:
            scoped_cache = self._open(scope, bound, tenant, varies)
        elif scoped_cache.bound is not bound:
            scoped_cache.bind(bound)
        return scoped_cache, state

    def _bind(self, state: ConnectionState, *, recheck: bool) -> BoundContract:
        contract, database = self.contract, Database.of(state)
        route = (database.alias, state.schema)
        bound = self._bound.get(route)
        if bound and bound.database is database and not (recheck or bound.is_outdated):
            return bound
        plan = database.plan(contract, state)
        # If the database is down, carry on with what is known. The load will say so, if it comes.
        with suppress(db.Error):
            database.refresh(state, min(MAX_AGE, contract.max_stale))
        if database.has_chores:
            database.do_chores(state)
        if bound is None or bound.database is not database or bound.is_outdated:
            if plan not in self._sources:
                self._sources[plan] = (self.new_source(plan, database.alias), Workload())
            bound = BoundContract(*self._sources[plan], database, state, bound)
            self._bound[route] = bound
        return bound

    def new_source(self, plan: Plan, alias: str) -> Source:
        assert isinstance(plan, QueryPlan)
        return ValueSource(plan, alias) if plan.contract.loader else RowSource(plan, alias)


def reader_for(contract: Contract) -> Reader[Any]:
    """The reader that application code uses for this contract."""
    if isinstance(contract, ModelContract):
        reader: Reader[Any] = getattr(contract.model.cached, contract.name)  # type: ignore[attr-defined]
        return reader
    for reader in list(_readers):
        with suppress(InvalidContract):
            if reader.contract.label == contract.label:
                return reader
    raise LookupError(f"{contract.label} has no reader.")


def _in_order(wanted: list[tuple[Key, Key]], found: dict[Any, Value]) -> dict[Any, Value]:
    keys = (key[0] if len(key) == 1 else key for key, _ in wanted)
    return {key: found[key] for key in keys if key in found}


def _no_tenant(contract: Contract) -> TenantRequired:
    return TenantRequired(
        f"{contract.label} holds tenant data, and there is no tenant. Read it inside "
        "tenant(...), or in a request for which CACHECONTRACT['TENANT_RESOLVER'] finds one."
    )


@on_reset
def _forget_all() -> None:
    for reader in list(_readers):
        reader._forget()
