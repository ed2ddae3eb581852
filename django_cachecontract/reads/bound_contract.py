"""A contract on one database: its terms, its keys' prefix, and whether it can cache there."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from queue import SimpleQueue

from cachebox import LRUCache
from django import db
from django.apps import apps
from django.db import DEFAULT_DB_ALIAS, connections, router

from .. import clock, tallies
from ..backends.connection_state import ConnectionState
from ..backends.databases.facts import TableFacts
from ..conf import config
from ..contracts.contract import Contract
from ..freshness.database import Database
from ..freshness.listing import MAX_AGE
from ..planning.dependency_keys import EVERYTHING, purge_key
from ..planning.plans import Plan
from ..planning.watches import Watch
from . import codec, switches
from .outcomes import Reason
from .source import Source

logger = logging.getLogger("django_cachecontract")

_ADVICE: dict[Reason | None, str] = {
    Reason.ROW_SECURITY: "It reads a table with row-level security. If its tenant and vary cover "
    "all that the policies depend on, set approved_by.",
    Reason.VIEW: "It reads a database view. Name all the models behind the view in depends.",
    Reason.COLLATION: "The database ignores case or accents in one of its keys, and the model "
    "doesn't say so. Set db_collation on that field.",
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
        #: For how many seconds one process may keep the others waiting for a key.
        self.lease = self._shortest_lease = config().LOAD_WAIT
        #: Since when, and how many, empty results were stored in Redis.
        self.negatives = (clock.NEVER, 0)

    def note_load(self, seconds: float) -> None:
        """A slow load is worth a longer wait, but not without end."""
        self.lease = min(max(self._shortest_lease, 2 * seconds), 10 * self._shortest_lease)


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
        place = (database.alias, state.schema)
        bound = self.known.get(place)
        if bound and bound.database is database and not (recheck or bound.is_outdated):
            return bound
        plans = [self._plan_for(contract, database, state) for contract in self.contracts]
        # If the database is down, keep the old catalog: a hit can still be served, and a miss
        # raises the error when it loads.
        with suppress(db.Error):
            database.refresh(state, min(MAX_AGE, self.terms.max_stale))
        if database.has_chores and not self._is_disabled(database):
            database.do_chores(state)
        if bound is None or bound.database is not database or bound.is_outdated:
            shared = self._sources.get(database.alias)
            if shared is None or shared[0].plan is not plans[0]:
                shared = (self._new_source(plans[0], database.alias), Workload())
                self._sources[database.alias] = shared
            bound = self.known[place] = BoundContract(self, plans, *shared, database, state, bound)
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
        self.watches = watches = frozenset().union(*(plan.watches for plan in plans))
        self._tables = _facts(database, state, watches, previous)
        self.catalog = catalog = database.catalog
        self.revision, self.follower = catalog.revision, database.follower
        self.plan: Plan = source.plan
        self.contract = contract = self.contracts[0]
        self.counts = tallies.of(contract.label)
        self.has_filter: bool = getattr(contract, "existence_filter", False)
        self.schema = state.schema
        schemas = [facts.schema for _, facts in sorted(self._tables.items()) if facts.schema]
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
        #: What its keys in Redis start with.
        self.redis_prefix = contract.label.encode() + b":"
        if ledger := self.follower.ledger:
            self.redis_prefix = ledger.entry_prefix + self.redis_prefix
        self.purge_keys = lru_cache(maxsize=1_024)(self._purge_keys)

        #: Why nothing can be cached here, if so.
        self.refusal = self._find_refusal(watches)
        is_news = not (previous and previous.refusal is self.refusal)
        if self.refusal in _ADVICE and is_news and not source.is_transparent:
            logger.warning("%s isn't cached. %s", contract.label, _ADVICE[self.refusal])

    def _find_refusal(self, watches: frozenset[Watch]) -> Reason | None:
        if self.database.identity is None:
            return Reason.NO_OUTBOX
        if self.schema is None:
            return Reason.UNKNOWN_SCHEMA
        # ``approved_by`` and ``depends`` can allow row security or a view for a contract's one
        # known query. They can't for cached queries, which may be anything.
        is_declared = not self.source.is_transparent
        for facts in self._tables.values():
            if facts.row_security and not (is_declared and self.contract.approved_by):
                return Reason.ROW_SECURITY
            if facts.is_view and not (is_declared and self._watches_all_behind(facts, watches)):
                return Reason.VIEW
        for watch in watches if is_declared else ():  # A query's source judges its own keys.
            columns = self._tables.get(watch.table, TableFacts()).columns
            # A write under one spelling of a key wouldn't reach the entry of another.
            if any(name in columns and columns[name].merges_spellings for name in watch.columns):
                return Reason.COLLATION
        return None if self.database.is_watching(watches) else Reason.NOT_LISTED_YET

    def _watches_all_behind(self, view: TableFacts, watches: frozenset[Watch]) -> bool:
        if view.view_tables is None:
            # The database can't name the view's tables, so trust the contract's ``depends``.
            return bool(self.contract.depends)
        return view.view_tables <= {watch.table for watch in watches}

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


def _is_one_of_several(contract: Contract, alias: str) -> bool:
    """Whether a router might send the same read to another database, other than a replica."""
    if alias != DEFAULT_DB_ALIAS:
        return True  # The others may not have been added to the settings yet.
    if not router.routers:
        return False
    # What is computed may read any model.
    models = apps.get_models() if contract.is_computed or not contract.model else [contract.model]
    return any(
        other != alias
        and not given.get("TEST", {}).get("MIRROR")
        and any(router.allow_migrate_model(other, model) for model in models)
        for other, given in connections.settings.items()
    )


def _facts(
    database: Database,
    state: ConnectionState,
    watches: frozenset[Watch],
    previous: BoundContract | None,
) -> dict[str, TableFacts]:
    """What the database says of the watched tables."""
    if database.identity is None:
        return {}
    try:
        return database.tables(state, {watch.table for watch in watches})
    except db.Error:
        if previous is None or previous.follower is not database.follower:
            raise
        return previous._tables  # The database is down, and memory may still serve.
