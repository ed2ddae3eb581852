"""The tables that contracts with ``outside_writers`` depend on."""

from __future__ import annotations

from django.apps import apps
from django.db import router

from ...backends.connection_state import ConnectionState
from ...contracts import registry
from ...freshness.database import Database
from ...freshness.planned import watch_sources
from ...planning.tables import table_name, tables
from .base import TriggeredTable


def declared() -> bool:
    contracts = registry.contracts().values()
    return any(watch_sources.values()) or any(contract.outside_writers for contract in contracts)


def targets(database: Database, state: ConnectionState) -> list[TriggeredTable]:
    columns: dict[str, set[str]] = {}
    outside: set[str] = set()
    for contract in registry.contracts().values():
        if contract.model and not router.allow_migrate_model(database.alias, contract.model):
            continue
        try:
            watches = database.plan(contract, state).watches
        except Exception:  # Reading the contract raises this, where somebody will see it.
            if contract.outside_writers:
                raise
            continue
        # Processes differ in the functions that they have imported, but must agree on triggers.
        for watch in watches if contract.model or contract.outside_writers else ():
            # Every contract's columns, or an outside write would cost the others a whole table.
            columns.setdefault(watch.table, set()).update(watch.columns)
            if contract.outside_writers:
                outside.add(watch.table)
    for source, outside_writers in watch_sources.items():
        for watch in source(state.connection):
            columns.setdefault(watch.table, set()).update(watch.columns)
            if outside_writers:
                outside.add(watch.table)
    found, tenants = {}, registry.tenant_model()
    for model in apps.get_models(include_auto_created=True):
        meta, name = model._meta, table_name(model._meta.db_table)
        if name in outside and not meta.proxy:
            keys = [f for f in meta.local_concrete_fields if f.related_model]
            own = {
                str(f.column).lower()
                for f in keys
                if f.related_model and f.related_model._meta.concrete_model is tenants
            }
            if tenant_column := registry.tenant_column_of(model):
                own.add(str(tenant_column.column).lower())
            found[meta.db_table] = TriggeredTable(
                meta.db_table,
                tuple(sorted(columns[name])),
                tuple(sorted(own & columns[name])),
                _cascading_to(name),
            )
    return [found[db_table] for db_table in sorted(found)]


def _cascading_to(name: str) -> tuple[str, ...]:
    found: set[str] = set()
    while new := {t.name for t in tables().values() if t.cascades & {name, *found}} - found:
        found |= new
    return tuple(sorted(found))
