"""Watches a function, a fragment or a loader run, to learn what its result depends on.

Each ORM query goes through the planner, raw SQL depends on the whole of each table that it names,
and a cached read passes its own dependencies on. Nothing here raises or changes a result. If
something was read that can't be accounted for, the result is returned and not kept.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial
from math import inf
from typing import Any

from cachebox import LRUCache
from django.db import connections, router
from django.db.models import Model

from .. import clock
from ..backends.connection_state import ConnectionState
from ..backends.memory import Entry
from ..compat.interrupts import is_interruption
from ..compat.routing import may_be_replicated, report_read_routing
from ..compat.selects import Select, add_select_wrapper
from ..contracts import registry
from ..contracts.contract import Contract
from ..contracts.keys import concrete
from ..contracts.sensitivity import access_data
from ..freshness.database import Database
from ..planning.planner import QueryDependencies, Refusal, plan_query
from ..planning.plans import Plan, fixed_watches
from ..planning.query_dependencies import MAX_VALUES, Unwatched
from ..planning.tables import table_name, tables, tables_read
from ..planning.watches import Watch, by_table
from .outcomes import Reason
from .refusals import report_refusal
from .rows import fetch_rows
from .source import LoadContext, computing

MAX_PLANNED_QUERIES = 256


class QueryPlanner:
    """Plans the queries that one contract's computations make on one database."""

    def __init__(self, plan: Plan, *, may_watch_any_table: bool = False) -> None:
        self.plan = plan
        self._may_watch_any_table = may_watch_any_table
        self._planned: LRUCache[object, QueryDependencies] = LRUCache(MAX_PLANNED_QUERIES)

    def dependencies(
        self, select: Select, database: Database, state: ConnectionState
    ) -> QueryDependencies:
        memo_key = (select.sql, state.schema, database.catalog.revision, database.catalog.own)
        if (found := self._planned.get(memo_key)) is None:
            watches = by_table(self.plan.watches)
            one_spelling = partial(database.has_one_spelling, state)
            plan = partial(plan_query, select.query, select.connection, watches, one_spelling)
            found = plan(registry.tenant_model())
            if more := [name for name in found.unwatched if self.may_watch(name, database, state)]:
                for name in more:
                    fixed = fixed_watches(tables()[name].model, select.connection)
                    watches[name] = fixed.union(watches.get(name, ()))
                found = plan(registry.tenant_model())
            self._planned[memo_key] = found
        return found

    def may_watch(self, table: str, database: Database, state: ConnectionState) -> bool:
        """Only if its writes are recorded already, since starting to is a cost to decide on."""
        if (known := tables().get(table)) is None:
            return False
        if self._may_watch_any_table or table in _tables_in(database.catalog.own):
            return True
        database.plans.complete(state)
        watched = _tables_in(database.catalog.own)
        if table in watched:
            return True
        meta = known.model._meta
        ends = [field.related_model._meta for field in meta.fields if field.related_model]
        return bool(meta.auto_created) and all(table_name(end.db_table) in watched for end in ends)


@lru_cache(maxsize=8)
def _tables_in(watches: frozenset[Watch]) -> set[str]:
    return {watch.table for watch in watches}


class Computation:
    """One run of the application's own code."""

    def __init__(self, planner: QueryPlanner, context: LoadContext) -> None:
        self._planner, self._context = planner, context
        self._contract, self._alias = planner.plan.contract, context.connection.alias
        self._database = Database.of(self._state)
        self.dependency_keys: dict[bytes, None] = {}
        self.watches: set[Watch] = set()
        #: The models that were read, at any depth, each with the database that it is written to.
        self.routes: dict[type[Model], str] = {}
        self.refusal: Reason | None = None
        self.expires = inf
        self._advice: dict[str, None] = {}
        self._tables: set[str] = set()
        self._unwatched: set[str] = set()
        #: Whether something was read that only ``depends`` can account for.
        self._has_hidden_reads = False
        self._replicas: set[tuple[type[Model], str]] = set()

    @property
    def _state(self) -> ConnectionState:
        """This thread's, since async code may make its queries on several."""
        return ConnectionState.of(connections[self._alias])

    @contextmanager
    def running(self) -> Iterator[None]:
        add_select_wrapper(_around_select)
        if router.routers:
            report_read_routing(_on_read_routed)
        with ExitStack() as stack:
            for connection in connections.all():
                stack.enter_context(connection.execute_wrapper(self._around_statement))
            stack.callback(computing.set, computing.get())
            computing.set(self)
            yield
        self._finish()

    def refuse(self, reason: Reason, advice: str | None = None) -> None:
        self.refusal = self.refusal or reason
        if advice:
            self._advice[advice] = None

    # Cached reads

    def admit(self, inner: Contract, tenant: object, alias: str) -> None:
        """The result may not reach anyone whom the inner contract's value isn't for."""
        outer, reads = self._contract, f"It reads {inner.label}"
        if inner.scoped and (not outer.scoped or tenant != self._context.tenant):
            self.refuse(Reason.WIDER_AUDIENCE, f"{reads} for a tenant that it isn't keyed by.")
        elif not set(inner.vary) <= set(outer.vary):
            self.refuse(Reason.WIDER_AUDIENCE, f"{reads}, and must vary in the same way.")
        elif inner.sensitive and not outer.sensitive:
            self.refuse(Reason.SENSITIVE, f"{reads}, and must be sensitive too.")
        elif inner.max_stale < outer.max_stale:
            self.refuse(Reason.LOOSER_BOUND, f"{reads}, whose max_stale is smaller.")
        if inner.model:
            self._note_route(inner.model)
        if alias != self._alias:
            self._read_elsewhere(inner.routed_by)

    def inherit(self, entry: Entry, refusal: Reason | None) -> None:
        self.dependency_keys.update(dict.fromkeys(entry.dependency_keys))
        self.expires = min(self.expires, entry.expires)
        self.routes.update(getattr(entry.copy, "routes", ()))
        self.refusal = self.refusal or refusal

    # Routing

    def _note_route(self, model: type[Model]) -> None:
        alias = router.db_for_write(model)
        if self.routes.setdefault(model, alias) != alias:
            self.refuse(Reason.OTHER_DATABASE)

    def _read_elsewhere(self, model: type[Model] | None) -> None:
        self.refuse(Reason.OTHER_DATABASE)
        if model and router.db_for_write(model) != self._alias:
            self._contract.last_routed_by = model

    def note_read_routed(self, model: type[Model], hints: dict[str, Any], alias: str) -> None:
        """A replica is where the routers send the reads of what they write to our database."""
        if (
            alias != self._alias
            and router.db_for_write(model, **hints) == self._alias
            and may_be_replicated(model, self._alias)
        ):
            self._replicas.add((concrete(model), alias))

    # Queries

    def around_select(self, select: Select, proceed: Callable[[], Any]) -> Any:
        model, alias = select.query.model, select.connection.alias
        is_replica = model is not None and (concrete(model), alias) in self._replicas
        if alias != self._alias and not is_replica:
            self._read_elsewhere(model)
            return proceed()
        connection = connections[self._alias]
        planned = self._plan(select)
        if model is not None:
            self._note_route(model)
        if is_replica and not self.refusal:
            select.redirect(connection)  # A replica may be behind the invalidations.
        try:
            result = proceed()
        except Exception:
            self.refuse(Reason.UNCACHEABLE_QUERY)  # The caller may carry on without its rows.
            raise
        if planned and not self.refusal:
            try:
                self._add(planned.keys_before(select.params))
                fetch = partial(fetch_rows, connection)
                self._add(planned.keys_after(select.params, _rows_in(result), fetch))
                self.watches |= planned.watches
            except Unwatched:
                self._read_whole(read.table for read in planned.tables)
        return result

    def _plan(self, select: Select) -> QueryDependencies | None:
        """None if it can't be planned, in which case it has been counted as raw SQL."""
        try:
            planned = self._planner.dependencies(select, self._database, self._state)
        except Exception as error:  # Somebody else's expression or compiler may not put up with it.
            if is_interruption(error):
                raise
            planned = None
        if planned and planned.refusal in (Refusal.LOCK, Refusal.EXPLAIN):
            self.refuse(Reason.UNCACHEABLE_QUERY, f"One of its queries {planned.refusal}.")
        if planned is None or planned.sql != select.sql:
            self._read_raw(select.sql)
            return None
        if planned.refusal is Refusal.CLOCK:
            self.expires = min(self.expires, clock.now() + self._contract.max_stale)
        self._has_hidden_reads |= bool(planned.refusal and planned.refusal.hides_reads)
        self._note_tables({read.table for read in planned.tables}, planned.unwatched)
        return planned

    def _around_statement(
        self, execute: Any, sql: Any, params: Any, many: bool, context: Any
    ) -> Any:
        connection = context["connection"]
        if computing.get() is self and not ConnectionState.of(connection).is_untracked():
            if connection.alias == self._alias:
                with _unobserved():
                    self._read_raw(str(sql))
            else:
                for name in tables_read(str(sql)):
                    self._read_elsewhere(tables()[name].model)
        return execute(sql, params, many, context)

    def _read_raw(self, sql: str) -> None:
        self._has_hidden_reads = True
        self._read_whole(tables_read(sql))

    def _read_whole(self, names: Iterable[str]) -> None:
        names, unwatched = set(names), set()
        for name in names:
            if not self._planner.may_watch(name, self._database, self._state):
                unwatched.add(name)
                continue
            for watch in fixed_watches(tables()[name].model, connections[self._alias]):
                if not watch.columns:
                    self.watches.add(watch)
                    self._add(watch.keys_read([()]))
        self._note_tables(names, unwatched)

    def _note_tables(self, names: set[str], unwatched: Collection[str]) -> None:
        """Ask of each table what the checks ask of a model in ``depends``."""
        new = names - self._tables
        self._tables |= new
        facts = self._database.tables(self._state, names) if new or unwatched else {}
        for name in unwatched:
            if not (name in facts and facts[name].is_view):
                self._unwatched.add(name)
                self.refuse(Reason.UNWATCHED_TABLE)
        for name in new:
            if known := tables().get(name):
                self._note_route(known.model)
                self._check_audience(known.model)
            if name in facts and facts[name].row_security and not self._contract.approved_by:
                advice = f"It reads {name}, which has row-level security. Set approved_by."
                self.refuse(Reason.ROW_SECURITY, advice)
            if name in facts and facts[name].is_view:
                self._read_view(name, facts[name].view_tables)

    def _read_view(self, name: str, behind: frozenset[str] | None) -> None:
        self._has_hidden_reads = True
        if behind is not None and behind <= tables().keys():
            self._read_whole(behind)
        elif not self._planner.plan.declared_tables - {name}:
            advice = f"It reads the view {name}. Name the models behind it in depends."
            self.refuse(Reason.VIEW, advice)

    def _check_audience(self, model: type[Model]) -> None:
        contract, label = self._contract, model._meta.label
        if not (contract.scoped or contract.approved_by) and registry.holds_tenant_rows(model):
            advice = f"It is SHARED, but {label} rows are tenants'. Name a tenant, or approved_by."
            self.refuse(Reason.WIDER_AUDIENCE, advice)
        if access_data(model) and not contract.may_be_sensitive:
            advice = f"It reads {label}, which decides access. Set sensitive and approved_by."
            self.refuse(Reason.SENSITIVE, advice)

    def _add(self, keys: Iterable[bytes]) -> None:
        self.dependency_keys.update(dict.fromkeys(keys))

    def _finish(self) -> None:
        # If we saw no query, or couldn't see them all, fall back on the declared ``depends``:
        # another thread or a library may have done the reading.
        if self._has_hidden_reads or not self._tables:
            self._add(self._planner.plan.declared_keys)
        if not self.refusal and not self.watches <= self._database.catalog.own:
            self._database.watch(self.watches)
            self._database.do_chores(self._state)
        known = tables()
        missing = sorted(known[n].model._meta.label if n in known else n for n in self._unwatched)
        if missing or self._advice:
            report_refusal(self._contract, missing, list(self._advice))


@contextmanager
def _unobserved() -> Iterator[None]:
    computation = computing.get()
    try:
        computing.set(None)
        yield
    finally:
        computing.set(computation)


def _around_select(select: Select, proceed: Callable[[], Any]) -> Any:
    computation = computing.get()
    if (
        not isinstance(computation, Computation)
        or ConnectionState.of(select.connection).is_untracked()
    ):
        return proceed()
    with _unobserved():  # Neither its SQL nor our own is to be taken for raw SQL.
        return computation.around_select(select, proceed)


def _on_read_routed(model: type[Model], hints: dict[str, Any], alias: str) -> None:
    if isinstance(computation := computing.get(), Computation):
        computation.note_read_routed(model, hints, alias)


def _rows_in(result: Any) -> list[Any] | None:
    """The rows of a query that was fetched whole, which come in chunks, unless they are many."""
    is_whole = type(result) is list and all(isinstance(chunk, list | tuple) for chunk in result)
    if is_whole and sum(map(len, result)) <= 20 * MAX_VALUES:
        return [row for chunk in result for row in chunk]
    return None
