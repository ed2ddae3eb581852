"""Works out, once for each text of SQL, whether it can be cached and under which contracts."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from cachebox import LRUCache
from django import db
from django.db import connections

from ..backends.connection_state import ConnectionState
from ..compat.selects import Select
from ..conf import on_reset
from ..contracts import registry
from ..contracts.keys import AnyField
from ..contracts.queries_contract import QueriesContract
from ..exceptions import InvalidKey
from ..freshness.database import Database
from ..planning.planner import QueryDependencies, Refusal, plan_query
from ..planning.query_dependencies import TableRead
from ..planning.tables import column_name, tables_read
from ..planning.watches import by_table
from . import records
from .source import QueryReader
from .statements import Shape
from .watching import watches_on

logger = logging.getLogger("django_cachecontract")

MAX_SHAPES, MAX_SQL = 2_000, 50_000
_shapes: LRUCache[tuple[str, str], Shape] = LRUCache(MAX_SHAPES)
_readers: dict[tuple[tuple[QueriesContract, ...], frozenset[str]], QueryReader] = {}


@on_reset
def forget() -> None:
    _shapes.clear()
    _readers.clear()


def shape_of(select: Select, model: Any, alias: str) -> Shape:
    """``model`` is the queryset's, which has a contract, and ``alias`` is the primary."""
    shape = _shapes.get((alias, select.sql))
    if shape is None:
        shape = _new_shape(select, model, alias)
        if len(select.sql) <= MAX_SQL:
            _shapes.insert((alias, select.sql), shape)
    return shape


def _new_shape(select: Select, model: Any, alias: str) -> Shape:
    declared, state = registry.query_contracts(), ConnectionState.of(connections[alias])
    exact_fields: list[AnyField] = []
    refusal = None
    if len(select.sql) > MAX_SQL:
        refusal = "too long"
    elif not state.supported or state.connection.vendor != select.connection.vendor:
        refusal = "unsupported database"
    plan = QueryDependencies("", None) if refusal else _plan(select, state, exact_fields)
    contracts = dict.fromkeys(declared[model])
    for read in plan.tables:
        contracts |= dict.fromkeys(declared.get(read.model, ()))
    first, *others = contracts
    group = (first, *sorted(others, key=lambda contract: contract.label))
    tables = frozenset(read.table for read in plan.tables)
    return Shape(
        select.sql,
        alias,
        tables,
        records.record_for(first.label, select.sql[:MAX_SQL], tables),
        _readers.setdefault((group, tables), QueryReader(group, tables)),
        plan,
        refusal or _refusal(plan, select.sql, declared),
        exact_fields,
        [_tenant_place(read) for read in plan.tables if _belongs_to_tenants(read)],
    )


def _plan(select: Select, state: ConnectionState, exact: list[AnyField]) -> QueryDependencies:
    database, named = Database.of(state), tables_read(select.sql, select.connection.vendor)

    def has_one_spelling(field: AnyField) -> bool:
        if (answer := database.has_one_spelling(state, field)) and field not in exact:
            exact.append(field)
        return answer

    watches = by_table(watches_on(named, database.alias))
    try:
        return plan_query(
            select.query, select.connection, watches, has_one_spelling, registry.tenant_model()
        )
    except db.Error:
        raise
    except Exception:
        logger.exception("This query isn't cached: %s", records.shape_text(select.sql))
        return QueryDependencies("", Refusal.CUSTOM_SQL)


def _refusal(plan: QueryDependencies, sql: str, declared: Mapping[Any, Any]) -> str | None:
    if missing := {read.model._meta.label for read in plan.tables if read.model not in declared}:
        return f"reads {', '.join(sorted(missing))}, without CachedQueries"
    if plan.refusal:
        return plan.refusal.value
    if plan.unwatched:
        return f"reads {', '.join(sorted(plan.unwatched))} in a way that isn't watched"
    # The plan comes from a second compilation, and says nothing about any other SQL.
    return None if plan.sql == sql and plan.tables else Refusal.CUSTOM_SQL.value


def _belongs_to_tenants(read: TableRead) -> bool:
    return any(contract.scoped for contract in registry.query_contracts().get(read.model, ()))


def _tenant_place(read: TableRead) -> int | None:
    contract = registry.query_contracts()[read.model][0]
    steps = contract.tenant_steps
    if contract.model._meta.db_table != read.model._meta.db_table or len(steps) > 1:
        return None
    field = steps[0] if steps else read.model._meta.pk
    if steps and field.is_relation and not field.target_field.primary_key:  # type: ignore[attr-defined]
        return None
    places = read.pins.get(column_name(field), ()) if field.column else ()
    return places[0] if len(places) == 1 else None


def tenant_of(shape: Shape, params: Sequence[Any]) -> object:
    """The tenant whose rows are the only ones that the statement can read, or None."""
    if not shape.tenant_places or None in shape.tenant_places:
        return None
    try:
        found = {registry.tenant_id(params[place or 0]) for place in shape.tenant_places}
    except InvalidKey:
        return None
    return found.pop() if len(found) == 1 else None
