"""A contract on one database: its terms, its keys' prefix, and whether it can cache there."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from queue import SimpleQueue

from cachebox import LRUCache
from django import db
from django.db import DEFAULT_DB_ALIAS, connections, router

from .. import clock, tallies
from ..backends.connection_state import ConnectionState
from ..conf import config
from ..contracts.contract import Contract
from ..freshness.catalog import MAX_AGE
from ..freshness.database import Database
from ..planning.dependency_keys import EVERYTHING, canonical, purge_key
from ..planning.plans import Plan
from ..planning.tables import tables as known_tables
from . import codec, switches
from .outcomes import Reason
from .source import Source

logger = logging.getLogger("django_cachecontract")

_ADVICE: dict[Reason | None, str] = {
    Reason.ROW_SECURITY: "It reads a table with row-level security. If its tenant and vary cover "
    "all that the policies depend on, set approved_by.",
    Reason.VIEW: "It reads a database view. Name the models behind the view in depends.",
}


class Terms:
    """The strictest terms of the contracts that one reader's entries come under."""

    def __init__(self, contracts: Sequence[Contract]) -> None:
        self.max_stale = min(each.max_stale for each in contracts)
        self.check_every = min(each.check_every for each in contracts)
        self.ttl = min(each.ttl for each in contracts)
        self.negative_ttl = min(each.negative_ttl for each in contracts)
        self.max_bytes = min(each.max_bytes for each in contracts)
        self.stale_if_error = all(each.stale_if_error for each in contracts)
        self.stale_while_revalidate = all(each.stale_while_revalidate for each in contracts)
        self.outside_writers = any(each.outside_writers for each in contracts)


class Workload:
    """What a contract's loads share within a process."""

    def __init__(self) -> None:
        #: Unlike a ``Semaphore``, this is written in C, so no interrupt leaves it half-changed.
        self.permits: SimpleQueue[None] = SimpleQueue()
        for _ in range(config().MAX_CONCURRENT_LOADS):
            self.permits.put(None)
        self.loading_threads: set[int] = set()
        #: How long the latest load took.
        self.load_seconds = 0.0
        #: Since when, and how many, empty results were stored in Redis.
        self.negatives = (clock.NEVER, 0)


class Binder:
    """Keeps one reader's ``BoundContract`` for each database and schema."""

    def __init__(
        self,
        contracts: Sequence[Contract],
        plan_for: Callable[[Contract, Database, ConnectionState], Plan],
        new_source: Callable[[Plan, str], Source],
    ) -> None:
        #: Reads are counted under the first.
        self.contracts = tuple(contracts)
        self.terms = Terms(contracts)
        self.known: LRUCache[tuple[str, str | None], BoundContract] = LRUCache(10_000)
        self._plan_for, self._new_source = plan_for, new_source
        self._sources: dict[str, tuple[Source, Workload]] = {}

    def bind(self, state: ConnectionState, *, recheck: bool = False) -> BoundContract:
        """The one for this connection. With ``recheck``, reads the catalog again if it is old."""
        database = Database.of(state)
        route = (database.alias, state.schema)
        bound = self.known.get(route)
        if bound and bound.database is database and not (recheck or bound.is_outdated):
            return bound
        plans = [self._plan_for(contract, database, state) for contract in self.contracts]
        # If the database is down, carry on with what is known. The load will say so, if it comes.
        with suppress(db.Error):
            database.refresh(state, min(MAX_AGE, self.terms.max_stale))
        if database.has_chores and not self._is_disabled(database):
            database.do_chores(state)
        if bound is None or bound.database is not database or bound.is_outdated:
            shared = self._sources.get(database.alias)
            if shared is None or shared[0].plan is not plans[0]:
                shared = (self._new_source(plans[0], database.alias), Workload())
                self._sources[database.alias] = shared
            bound = self.known[route] = BoundContract(self, plans, *shared, database, state, bound)
        return bound

    def _is_disabled(self, database: Database) -> bool:
        reason = switches.reason_to_bypass(database.catalog.switches, self.contracts, None, None)
        return reason is Reason.DISABLED


class BoundContract:
    """Holds until the database's catalog changes."""

    def __init__(
        self,
        binder: Binder,
        plans: Sequence[Plan],
        source: Source,
        workload: Workload,
        database: Database,
        state: ConnectionState,
        previous: BoundContract | None,
    ) -> None:
        self.binder, self.contracts, self.terms = binder, binder.contracts, binder.terms
        self.source, self.workload, self.database = source, workload, database
        self.catalog = catalog = database.catalog
        self.revision, self.follower = catalog.revision, database.follower
        self.plan: Plan = source.plan
        self.contract = contract = self.contracts[0]
        self.counts = tallies.of(contract.label)
        self.schema = state.schema
        watches = frozenset().union(*(plan.watches for plan in plans))
        self._schemas: tuple[list[str], bool] | None = None
        self._has_blind_view = False
        if previous and previous.follower is self.follower:
            self._schemas, self._has_blind_view = previous._schemas, previous._has_blind_view
        if self._schemas is None and database.identity:
            tables = {watch.table for watch in watches}
            self._has_blind_view = not contract.depends and _has_view(state, tables)
            self._schemas = state.dialect.describe(state.query, tables)
        schemas, row_security = self._schemas or ([], False)
        home = (catalog.prefix or "").removesuffix(".")
        #: Whether the data is a tenant's by the schema that it is in.
        self.per_schema = bool(self.schema) and (not schemas or any(s != home for s in schemas))
        # What is computed may draw on any contract, and so on any of the schema's tables.
        if self.schema is None or (self.schema and contract.is_computed):
            self.per_schema = True
        #: Whether it may be one tenant's, by its schema or by the database that a router chose.
        self.is_partitioned = self.per_schema or _is_one_of_several(contract, database.alias)
        what = [part for plan in plans for part in (plan.contract.label, plan.shape)]
        where = (schemas or self.schema, self.per_schema and self.schema)
        self.prefix = codec.digest(ascii((database.identity, *what, *where)).encode())
        #: Process memory is judged by this alias's follower, so aliases don't share entries there.
        self.local_prefix = self.prefix + database.alias.encode()
        self.purge_keys = lru_cache(maxsize=1_024)(self._purge_keys)

        #: Why nothing can be cached here, if so.
        self.refusal: Reason | None = None
        if database.identity is None:
            self.refusal = Reason.NO_OUTBOX
        elif self.schema is None:
            self.refusal = Reason.UNKNOWN_SCHEMA
        elif row_security and (source.is_transparent or not contract.approved_by):
            self.refusal = Reason.ROW_SECURITY
        elif self._has_blind_view:
            self.refusal = Reason.VIEW
        elif not (database.is_sandbox or watches <= catalog.active):
            self.refusal = Reason.NOT_LISTED_YET
        is_news = not (previous and previous.refusal is self.refusal)
        if self.refusal in _ADVICE and is_news and not source.is_transparent:
            logger.warning("%s isn't cached. %s", contract.label, _ADVICE[self.refusal])

    @property
    def is_outdated(self) -> bool:
        return self.revision != self.catalog.revision

    def reason_to_bypass(self, tenant: object) -> Reason | None:
        """Why this tenant's reads are answered from the database, if they are."""
        chosen = self.catalog.switches
        reason = switches.reason_to_bypass(chosen, self.contracts, tenant, self.schema)
        return reason if reason in switches.SWITCHED_OFF else self.refusal or reason

    def _purge_keys(self, tenant: object) -> tuple[bytes, ...]:
        """The dependency keys by which operators purge all of this tenant's entries."""
        found = [EVERYTHING, purge_key(None, tenant)]
        for contract in self.contracts:
            found += [purge_key(contract.label), purge_key(contract.label, tenant)]
        return tuple(dict.fromkeys(found))

    def tenant_keys(self, tenant: object, parameter: object) -> tuple[list[bytes], list[bytes]]:
        watched = []
        for pinned in self.plan.dependencies.pinned:
            watched.append(pinned.watch.key())
            if pinned.parameters[:1] == (0,):
                watched.append(pinned.watch.key([canonical(parameter)]))
        return list(self.purge_keys(tenant)), watched


def _is_one_of_several(contract: Contract, alias: str) -> bool:
    """Whether a router might send the same read to another database, other than a replica."""
    if alias != DEFAULT_DB_ALIAS:
        return True  # The others may not have been added to the settings yet.
    model = contract.routed_by
    if not (model and router.routers):
        return False
    return any(
        other != alias
        and not given.get("TEST", {}).get("MIRROR")
        and router.allow_migrate_model(other, model)
        for other, given in connections.settings.items()
    )


def _has_view(state: ConnectionState, tables: set[str]) -> bool:
    known = known_tables()
    if all(known[table].managed for table in tables & known.keys()):
        return False
    with state.untracked(), state.connection.cursor() as cursor:
        listed = state.connection.introspection.get_table_list(cursor)
    return any(each.type == "v" and each.name.lower() in tables for each in listed)
