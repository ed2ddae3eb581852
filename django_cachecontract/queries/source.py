"""Plugs statements into the read path. The raw value is the rows as the driver gave them."""

from __future__ import annotations

import pickle
from collections import Counter
from collections.abc import Callable, Sequence
from copy import copy
from functools import partial
from itertools import chain
from typing import Any

from cachebox import TTLCache
from django.db import connections

from ..backends.connection_state import ConnectionState
from ..backends.memory import Entry
from ..compat.connections import Connection
from ..conf import on_reset
from ..contracts import registry
from ..contracts.contract import Contract
from ..freshness.database import Database
from ..planning.dependency_keys import canonical, is_purge, purge_key
from ..planning.plans import Key, Plan
from ..reads.instances import IMMUTABLE
from ..reads.outcomes import Outcome, Reason
from ..reads.reader import Reader
from ..reads.source import LoadContext, Loaded, Source
from .statements import Shape, Statement
from .watching import watches_on

Row = tuple[Any, ...]
MAX_ROWS = 10_000
#: Stands for the tenant in the purge keys of an entry that may hold any tenant's rows.
ANY_TENANT = "*"
#: A result is kept ready for at most this many ways of reading it, such as a model and its proxy.
MAX_COPIERS = 2
_BYTES_PER_ROW, _BYTES_PER_VALUE = 300, 90

#: Statements whose results were too large. They skip the cache for a while.
oversized: TTLCache[str, bool] = TTLCache(1_000, 300)
on_reset(oversized.clear)


class Result:
    """An entry's rows, and what has been made of them."""

    __slots__ = ("copiers", "rows")

    def __init__(self, rows: Sequence[Row]) -> None:
        self.rows = rows
        #: For each way of reading the rows, what makes the caller's own copy of the outcome.
        self.copiers: dict[object, Callable[[], Any]] = {}

    def __call__(self) -> Result:
        return self

    def keep_copier(self, way: object, copier: Callable[[], Any]) -> None:
        # A new dict, since other threads may be reading the old one.
        kept = list(self.copiers.items())[1 - MAX_COPIERS :]
        self.copiers = dict([*kept, (way, copier)])


def has_only_immutables(rows: Sequence[Sequence[Any]]) -> bool:
    return IMMUTABLE.issuperset(map(type, chain.from_iterable(rows)))


class QuerySource(Source):
    is_transparent = True

    def __init__(self, plan: Plan, alias: str, contracts: Sequence[Contract]) -> None:
        super().__init__(plan, alias)
        labels = [contract.label for contract in contracts if contract.scoped]
        purged_by = [None, *labels] if labels else []
        self._any_tenant = [purge_key(label, ANY_TENANT) for label in purged_by]

    def dependency_keys(self, context: LoadContext, key: Key) -> Sequence[bytes]:
        [statement] = key
        found = statement.shape.dependencies.keys_before(statement.params)
        return found if statement.tenant is not None else [*found, *self._any_tenant]

    def load(self, context: LoadContext, keys: Sequence[Key]) -> list[Loaded]:
        return [self._load(context.connection, statement) for (statement,) in keys]

    def _load(self, connection: Connection, statement: Statement) -> Loaded:
        shape, state = statement.shape, ConnectionState.of(connection)
        rows = tuple(_fetch(connection, shape.sql, statement.params))
        if len(rows) > MAX_ROWS:
            return Loaded(rows, refusal=Reason.TOO_LARGE)
        if not (has_only_immutables(rows) or _can_pickle(rows)):
            return Loaded(rows, refusal=Reason.UNCACHEABLE_QUERY)
        if refusal := _refusal_by_catalog(shape, state):
            return Loaded(rows, refusal=refusal)
        plan = shape.dependencies
        found = plan.keys_after(statement.params, rows, partial(_probe, state))
        return Loaded(rows, found, watches=plan.watches)

    def prepare(self, raw: Any) -> Result:
        return Result(raw)

    def prepared_bytes(self, raw: Any, copy: Callable[[], Any]) -> int:
        width = len(raw[0]) if raw else 0
        return MAX_COPIERS * (1 + len(raw)) * (_BYTES_PER_ROW + width * _BYTES_PER_VALUE)

    def same(self, one: Any, other: Any) -> bool:
        """In any order, since the database is free to choose one where the query leaves ties."""
        return bool(one == other or Counter(map(repr, one)) == Counter(map(repr, other)))

    def read_plainly(self, context: LoadContext, keys: Sequence[Key]) -> dict[Key, Any]:
        """No result, so that the caller runs the ORM, on whichever database the router chose."""
        return dict.fromkeys(keys)


def _refusal_by_catalog(shape: Shape, state: ConnectionState) -> Reason | None:
    database, by_wildcard = Database.of(state), registry.policy().by_wildcard
    facts = database.tables(state, shape.tables)
    for read in shape.dependencies.tables:
        if (table := facts.get(read.table)) is None:
            continue
        if table.is_view:
            return Reason.VIEW
        if table.written_by_triggers and any(
            contract.model in by_wildcard for contract in registry.query_contracts()[read.model]
        ):
            return Reason.WRITTEN_BY_TRIGGERS
    is_exact = all(database.has_one_spelling(state, field) for field in shape.exact_fields)
    return None if is_exact else Reason.COLLATION


def _fetch(connection: Connection, sql: str, params: Sequence[Any]) -> list[Row]:
    with connection.cursor() as cursor:
        cursor.execute(sql, params)
        return list(cursor.fetchall())


def _probe(state: ConnectionState, sql: str, params: Sequence[Any]) -> list[Row]:
    return state.query(sql, params)


def _can_pickle(rows: Sequence[Row]) -> bool:
    try:
        pickle.dumps(rows, 5)
    except (pickle.PicklingError, TypeError, AttributeError):
        return False
    return True


class QueryReader(Reader[Result | None]):
    """Reads the statements that use just these tables, which have these contracts."""

    def __init__(self, contracts: Sequence[Contract], tables: frozenset[str]) -> None:
        super().__init__(lambda: contracts[0], contracts[1:])
        self._contracts, self._tables = contracts, tables
        self._plans: dict[tuple[Contract, str], Plan] = {}

    def plan_for(self, contract: Contract, database: Database, state: ConnectionState) -> Plan:
        # The read path judges these watches' tables, and a many-to-many table is no contract's.
        if (plan := self._plans.get((contract, database.alias))) is None:
            plan = copy(database.plan(contract, state))
            plan.watches = watches_on(self._tables, database.alias)
            self._plans[contract, database.alias] = plan
        return plan

    def new_source(self, plan: Plan, alias: str) -> Source:
        return QuerySource(plan, alias, self._contracts)

    def note(
        self, key: Key, outcome: Outcome, reason: Reason | None, given: Any, previous: Entry | None
    ) -> None:
        if outcome is Outcome.REDIS:
            return
        [statement] = key
        shape = statement.shape
        record = shape.record
        shape.not_hit += 1
        if reason is Reason.TOO_LARGE:
            oversized.insert(str(statement), True)
        if outcome is not Outcome.MISS or reason is Reason.TOO_LARGE:
            record.uncached[str(reason)] += 1
            return
        record.misses += 1
        shape.cold_streak += reason is Reason.COLD
        if reason is Reason.INVALIDATED:
            record.invalidated_by[_cause(statement, previous)] += 1


def _cause(statement: Statement, entry: Entry | None) -> str:
    """The table whose change invalidated the entry, as nearly as its keys tell."""
    shape = statement.shape
    if entry is None:  # It was in Redis, which says only that it is invalid.
        return " or ".join(sorted(shape.tables))
    invalidations = Database.of(ConnectionState.of(connections[shape.alias])).follower.invalidations
    changed = {k for k in entry.dependency_keys if not invalidations.spared([k], entry.sequence)}
    if any(map(is_purge, changed)):
        return "a purge"
    linked = set()
    for step in shape.dependencies.steps:
        table, link = step.by_params.watch.table, step.link
        keys = step.by_params.keys(statement.params, step.columns)
        if link and (shown := link.shown_by(statement.params, entry.raw)) is not None:
            keys += link.watch.keys_read([(canonical(value),) for value in shown], step.columns)
        elif link:
            linked.add(table)
        if not changed.isdisjoint(keys):
            return table
    return " or ".join(sorted(linked or shape.tables))
