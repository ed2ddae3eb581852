"""``Model.cached.name``: the public reads, and the shortest way to a hit."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from time import perf_counter
from typing import Any, Generic, TypeVar
from weakref import WeakSet

from asgiref.sync import sync_to_async
from django.core.exceptions import SynchronousOnlyOperation
from django.db import DEFAULT_DB_ALIAS, connections, router

from ..backends.connection_state import ConnectionState
from ..backends.memory import Entry
from ..backends.search_path import schema_switching
from ..compat.interrupts import then_always
from ..conf import on_reset
from ..context import LazyTenant, Scope, bypassing, current_scope, current_tenant
from ..contracts.contract import Contract
from ..contracts.model_contract import ModelContract
from ..exceptions import InvalidContract, InvalidKey, TenantRequired
from ..freshness.database import Database
from ..planning.plans import Key, Plan
from . import lookup, vary
from .batch import Answer
from .bound_contract import Binder, BoundContract
from .computed import source_for
from .events import Witness, listeners
from .outcomes import IN_MEMORY, Outcome, Reason
from .scoped_cache import CHUNK, KeyAndId, ScopedCache
from .single_flight import Turn
from .source import LoadContext, Source, computing

Value = TypeVar("Value")
MAX_KEYS = 1_000_000
#: In place of ``vary`` values that a disabled contract couldn't find. Nothing is cached under it.
_NO_VARY = ("",)
_REMEMBERED = frozenset({Outcome.PROCESS, Outcome.REDIS, Outcome.MISS})

#: The database, the schema and the ``vary`` values of a read.
Place = tuple[str, str | None, tuple[str, ...]]
_USUAL_PLACE: Place = (DEFAULT_DB_ALIAS, "", ())

_readers: WeakSet[Reader[Any]] = WeakSet()


class Reader(Generic[Value]):
    """Reads one contract. Each call returns the caller's own copy.

    Its entries also come under the ``others``, if any: their bounds, switches and purges.
    """

    do_not_call_in_templates = True

    def __init__(self, resolve: Callable[[], Contract], others: Sequence[Contract] = ()) -> None:
        self._resolve, self._others = resolve, tuple(others)
        self._forget()
        _readers.add(self)

    def _forget(self) -> None:
        self._contract: Contract | None = None
        self._binder: Binder | None = None

    @property
    def contract(self) -> Contract:
        if self._contract is None:
            self._contract = self._resolve()
        return self._contract

    @property
    def binder(self) -> Binder:
        if self._binder is None:
            self._binder = Binder((self.contract, *self._others), self.plan_for, self.new_source)
        return self._binder

    def __repr__(self) -> str:
        return f"<Reader of {self.contract.label}>"

    def get(self, *key: object) -> Value:
        """The value for a key. A ``CachedRow`` raises ``DoesNotExist`` when there is none."""
        contract, key_id = self._contract or self.contract, key
        if len(key) != 1 or type(key[0]) is not contract.plain_key_type:
            key, key_id = contract.identify(key)
        return self.read(key, None, None, None, key_id)

    def get_many(self, keys: Iterable[object]) -> dict[Any, Value]:
        """The values by key, in the order given, without the rows that don't exist."""
        identified = self._identify_all(keys)
        return self._read_many(identified) if identified else {}

    async def aget(self, *key: object) -> Value:
        return self._only(await self._aread_many([self.contract.identify(key)]))

    async def aget_many(self, keys: Iterable[object]) -> dict[Any, Value]:
        if hasattr(keys, "__aiter__"):  # A queryset of keys, say.
            keys = [key async for key in keys]
        identified = self._identify_all(keys)
        return await self._aread_many(identified) if identified else {}

    def read(
        self,
        key: Key,
        given: Any = None,
        alias: str | None = None,
        tenant: object = None,
        key_id: Key | None = None,
    ) -> Value:
        """The value for a key that is taken as it is. The source gets ``given`` on a miss.

        With an ``alias``, no tenant is needed. ``tenant`` then says whose the entry is, if known.
        """
        key_id = key_id or key
        cache = self._cache(True, alias, tenant)
        assert cache
        witness = _witness(cache) if listeners or computing.get() else None
        if cache.get_ready(key_id, True, True) and (entry := cache.hit(key_id, witness)):
            if witness:
                witness.report()
            return self._only({}) if entry.absent else entry.copy()
        found = self._read_missing(cache, [(key, key_id)], given, witness)
        if witness:
            witness.report()
        return self._only(found)

    async def aread(
        self, key: Key, given: Any = None, alias: str | None = None, tenant: object = None
    ) -> Value:
        return self._only(await self._aread_many([(key, key)], given, alias, tenant))

    def refresh(self, keys: Iterable[object], within: float) -> int:
        """Load the keys that are missing or expire within this many seconds. Returns how many."""
        if not (identified := self._identify_all(keys)):
            return 0
        turn = Turn()
        answers = then_always(
            turn.release, lookup.read, *self.open(), turn, identified, None, within
        )
        return sum(answer.outcome is Outcome.MISS for answer in answers.values())

    def open(
        self, alias: str | None = None, tenant: object = None
    ) -> tuple[ScopedCache, ConnectionState]:
        """The current scope's cache and this thread's connection. The rest is as in ``read()``."""
        cache = self._cache(True, alias, tenant)
        assert cache
        return self._connect(cache)

    def plan_for(self, contract: Contract, database: Database, state: ConnectionState) -> Plan:
        return database.plan(contract, state)

    def new_source(self, plan: Plan, alias: str) -> Source:
        return source_for(plan, alias)

    def note(
        self, key: Key, outcome: Outcome, reason: Reason | None, given: Any, previous: Entry | None
    ) -> None:
        """A hook for finer statistics. Called for each key that wasn't a hit in memory.

        After a miss, ``previous`` is the entry that memory held before, if any.
        """

    def _identify_all(self, keys: Iterable[object]) -> list[KeyAndId]:
        contract = self.contract
        if isinstance(keys, str | bytes) or not isinstance(keys, Iterable):
            kind = type(keys).__name__
            raise InvalidKey(f"{contract.label}.get_many() takes a list of keys, not a {kind}.")
        if len(listed := list(islice(keys, MAX_KEYS + 1))) > MAX_KEYS:
            raise InvalidKey(f"{contract.label}.get_many() takes at most {MAX_KEYS} keys.")
        return contract.identify_all(listed)

    def _only(self, found: dict[Any, Value]) -> Value:
        for value in found.values():
            return value
        contract = self.contract
        assert contract.model
        message = f"{contract.model._meta.object_name} matching {contract.label} does not exist."
        raise contract.model.DoesNotExist(message)  # type: ignore[attr-defined]

    # Finding the scope's cache

    def _cache(self, may_block: bool, alias: str | None, tenant: object) -> ScopedCache | None:
        """None only if finding it would block and it mayn't."""
        contract = self._contract or self.contract
        if alias is None and contract.scoped:
            tenant = found = current_tenant.get()
            if type(found) is LazyTenant:
                tenant = found.resolve() if may_block else found.id
            if tenant is None:
                if may_block or found is None:
                    raise _no_tenant(contract)
                return None
        scope = current_scope.get() or Scope()
        place: Place | None = _USUAL_PLACE
        if router.routers or schema_switching or contract.vary or contract.is_computed:
            place = self._place(scope, may_block, alias, tenant)
        elif alias and alias != DEFAULT_DB_ALIAS:
            place = (alias, "", ())
        cache: ScopedCache | None = scope.scoped_caches.get((self, tenant, place))
        if cache or place is None:
            return cache
        binder = self._binder or self.binder
        if (bound := binder.known.get(place[:2])) is None:
            if not may_block:
                return None
            bound = binder.bind(ConnectionState.of(connections[place[0]]))
        return self._add_cache(scope, bound, tenant, place[2])

    def _place(
        self, scope: Scope, may_block: bool, alias: str | None, tenant: object
    ) -> Place | None:
        """None only if finding it would block and it mayn't."""
        if schema_switching and not may_block:
            return None
        contract = self._contract or self.contract
        try:
            alias = alias or contract.alias
            varies = vary.values(contract, scope)
        except (SynchronousOnlyOperation, InvalidKey):
            if not may_block:
                return None
            if not (alias and self._is_switched_off(alias, tenant)):
                raise
            varies = _NO_VARY
        schema = ConnectionState.of(connections[alias]).schema if schema_switching else ""
        return alias, schema, varies

    def _is_switched_off(self, alias: str, tenant: object) -> bool:
        bound = self.binder.bind(ConnectionState.of(connections[alias]), recheck=True)
        return ScopedCache(Scope(), bound, tenant, ()).is_switched_off

    def _add_cache(
        self, scope: Scope, bound: BoundContract, tenant: object, varies: tuple[str, ...]
    ) -> ScopedCache:
        if scope.observer:
            for contract in bound.contracts:
                scope.observer.contract_used(contract, tenant, bound.is_partitioned)
        return scope.scoped_caches.setdefault(  # type: ignore[no-any-return]
            (self, tenant, (bound.database.alias, bound.schema, varies)),
            ScopedCache(scope, bound, tenant, varies),
        )

    def _connect(self, cache: ScopedCache) -> tuple[ScopedCache, ConnectionState]:
        """The same cache, brought into line with this thread's connection."""
        state = ConnectionState.of(connections[cache.bound.database.alias])
        bound = (self._binder or self.binder).bind(state)
        if bound.schema != cache.bound.schema:
            scope = current_scope.get() or Scope()
            cache = self._add_cache(scope, bound, cache.tenant, cache.vary)
        if bound is not cache.bound:
            cache.bind(bound)
        return cache, state

    # Reading

    def _read_many(
        self,
        keys: list[KeyAndId],
        given: Any = None,
        alias: str | None = None,
        tenant: object = None,
        outer_witness: Witness | None = None,
    ) -> dict[Any, Value]:
        cache = self._cache(True, alias, tenant)
        assert cache
        witness = outer_witness or (_witness(cache) if listeners or computing.get() else None)
        found, missing = cache.hits(keys, True, witness)
        if missing:
            found = _merge(keys, found, self._read_missing(cache, missing, given, witness))
        if witness and not outer_witness:
            witness.report()
        return found

    async def _aread_many(
        self,
        keys: list[KeyAndId],
        given: Any = None,
        alias: str | None = None,
        tenant: object = None,
    ) -> dict[Any, Value]:
        """Finds the hits on the event loop, and goes to a thread for the rest."""
        cache = self._cache(False, alias, tenant)
        if cache is None:
            return await sync_to_async(self._read_many)(keys, given, alias, tenant)
        witness = _witness(cache) if listeners or computing.get() else None
        if cache.lacks_only_a_check(keys[0][1], len(keys) == 1):
            await cache.follower.try_catching_up()
        found, missing = cache.hits(keys, False, witness)
        if missing:
            rest = await sync_to_async(self._read_many)(missing, given, alias, tenant, witness)
            found = _merge(keys, found, rest)
        if witness:
            witness.report()
        return found

    def _read_missing(
        self, cache: ScopedCache, keys: list[KeyAndId], given: Any, witness: Witness | None
    ) -> dict[Any, Value]:
        """Copies of the values that a hit didn't find, by key."""
        if enclosing := computing.get():
            # Our own queries aren't the enclosing computation's.
            def apart() -> dict[Any, Value]:
                computing.set(None)
                return self._read_missing(cache, keys, given, witness)

            return then_always(partial(computing.set, enclosing), apart)
        began, turn = perf_counter(), Turn()
        cache, answers = then_always(turn.release, self._look_up, cache, turn, keys, given)
        found, unanswered = {}, []
        for key, key_id in keys:
            if (answer := answers.get(key_id)) is None:
                unanswered.append(key)
                continue
            entry, outcome, reason, previous = answer
            cache.count(outcome, reason)
            if entry.fresh_as_of < cache.oldest:
                cache.oldest = entry.fresh_as_of
            if outcome in _REMEMBERED:
                cache.remember(key_id, entry)
            if outcome not in IN_MEMORY:
                self.note(key, outcome, reason, given, previous)
            if witness:
                witness.saw(entry, outcome, reason)
            if not entry.absent:
                found[key[0] if len(key) == 1 else key] = entry.copy()
        if unanswered:
            found = _merge(keys, found, self._read_plainly(cache, unanswered, given, witness))
        cache.seconds += perf_counter() - began
        return found

    def _look_up(
        self, cache: ScopedCache, turn: Turn, keys: list[KeyAndId], given: Any
    ) -> tuple[ScopedCache, dict[Key, Answer]]:
        """The cache, which connecting may change, and the answers by the key's id."""
        is_plain = bypassing.get() or cache.vary is _NO_VARY
        if len(keys) == 1 and not is_plain and (entry := turn.fetch_one(cache, keys[0])):
            return cache, {entry.id: Answer(entry, Outcome.REDIS, None)}
        cache, state = self._connect(cache)
        return cache, {} if is_plain else lookup.read(cache, state, turn, keys, given)

    def _read_plainly(
        self, cache: ScopedCache, keys: list[Key], given: Any, witness: Witness | None
    ) -> dict[Any, Value]:
        """As the ORM would, under ``bypass()`` or for a contract that is switched off."""
        reason = Reason.BYPASSED if bypassing.get() else cache.bypass or Reason.DISABLED
        cache.count(Outcome.BYPASS, reason, len(keys))
        if witness:
            witness.saw_plain_reads(len(keys), reason)
        found: dict[Key, Value] = {}
        connection = connections[cache.bound.database.alias]
        context = LoadContext(connection, cache.tenant, cache.vary, given)
        for start in range(0, len(keys), CHUNK):
            found |= cache.bound.source.read_plainly(context, keys[start : start + CHUNK])
        for key in keys:
            self.note(key, Outcome.BYPASS, reason, given, None)
        return {key[0] if len(key) == 1 else key: value for key, value in found.items()}


def _witness(cache: ScopedCache) -> Witness:
    return Witness(cache.bound.contracts, cache.tenant, cache.bound.database.alias)


def _merge(
    keys: list[KeyAndId], one: dict[Any, Value], other: dict[Any, Value]
) -> dict[Any, Value]:
    """Both sets of values, in the order of the keys."""
    if not one:
        return other
    both, order = one | other, (key[0] if len(key) == 1 else key for key, _ in keys)
    return {key: both[key] for key in order if key in both}


def _no_tenant(contract: Contract) -> TenantRequired:
    return TenantRequired(
        f"{contract.label} holds tenant data, and there is no tenant. Read it inside "
        "tenant(...), or in a request for which CACHECONTRACT['TENANT_RESOLVER'] finds one."
    )


def reader_for(contract: Contract) -> Reader[Any]:
    """The reader that application code uses for this contract."""
    if isinstance(contract, ModelContract):
        reader: Reader[Any] = getattr(contract.model.cached, contract.name)  # type: ignore[attr-defined]
        return reader
    for reader in readers_of(contract.label):
        return reader
    raise LookupError(f"{contract.label} has no reader.")


def readers_of(label: str) -> Iterator[Reader[Any]]:
    """This process's readers whose reads are counted under this contract."""
    for reader in list(_readers):
        with suppress(InvalidContract):
            if reader.contract.label == label:
                yield reader


@on_reset
def _forget_all() -> None:
    for reader in list(_readers):
        reader._forget()
