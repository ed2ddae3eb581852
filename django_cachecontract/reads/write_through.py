"""Refills a row's entry after the commit that changed it.

The refill is an ordinary read, made after delivery, so it is judged like any other load and can't
reopen the race between a fill and a later write.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from django.db import connections, router
from django.db.models import Q, QuerySet

from .. import tallies
from ..backends.connection_state import ConnectionState
from ..compat.interrupts import is_interruption
from ..contracts import registry
from ..contracts.keys import KeyField
from ..contracts.model_contract import ModelContract
from ..planning.changes import Change
from ..planning.plans import Key
from ..planning.tables import table_name
from .reloading import reload, report

#: A commit that changes more rows than this refills none: it would only slow the writer.
MAX_ROWS = 50

#: What a change says of a row, by attribute name.
Row = dict[str, object]


@lru_cache(maxsize=1)
def _columns(revision: int) -> dict[ModelContract, dict[str, dict[str, str]]]:
    """For each contract that writes through: attribute names by table and column."""
    found: dict[ModelContract, dict[str, dict[str, str]]] = {}
    for contract in registry.contracts().values():
        # What varies by user or locale has no one entry to refill.
        if isinstance(contract, ModelContract) and contract.write_through and not contract.vary:
            tables = found[contract] = {}
            for field in contract.model._meta.concrete_fields:
                columns = tables.setdefault(table_name(field.model._meta.db_table), {})
                # A change holds stored values, and a custom field may store something else.
                if KeyField(field, contract.label).is_built_in:
                    columns[str(field.column).lower()] = field.attname
    return found


def refill(using: str, changes: Sequence[Change]) -> None:
    for contract, tables in _columns(registry.revision).items():
        if not (rows := _written(tables, changes)):
            continue
        if ConnectionState.of(connections[using]).by_hand:
            return  # One raw statement can commit, begin again and write more.
        try:
            if router.db_for_write(contract.model) != using:
                continue
            for tenant_id, keys in _keys(contract, using, rows).items():
                loaded, errors = reload(contract, tenant_id, keys)
                tallies.of(contract.label).events["written_through"] += loaded
                report(contract, errors)
        except Exception as error:
            if is_interruption(error):
                raise
            report(contract, [error] * len(rows))


def _written(tables: dict[str, dict[str, str]], changes: Sequence[Change]) -> list[Row]:
    """The distinct rows that were inserted or updated, or none if there are too many."""
    found = set()
    for change in changes:
        if change.verb != "DELETE" and (attnames := tables.get(change.table)):
            for values in change.rows:
                pairs = zip(change.columns, values, strict=True)
                found.add(frozenset((attnames[c], v) for c, v in pairs if c in attnames))
                if len(found) > MAX_ROWS:
                    return []
    return [dict(row) for row in found if row]


def _keys(contract: ModelContract, using: str, rows: list[Row]) -> dict[object, list[Key]]:
    """By tenant. It takes a query where the changes don't say."""
    parts = [part.field.attname for part in contract.key_fields]
    whose = [contract.tenant_lookup] if contract.scoped else []
    direct = [field.attname for field in contract.tenant_path if field.target_field.primary_key]
    if len(direct) == len(contract.tenant_path) == len(whose) and all(
        row.keys() >= {*direct, *parts} for row in rows
    ):
        found: list[Any] = [[row[name] for name in direct + parts] for row in rows]
    else:
        matching = Q(*(Q(*row.items()) for row in rows), _connector=Q.OR)
        every: QuerySet[Any] = QuerySet(contract.model).using(using).order_by()
        found = list(every.filter(matching).values_list(*whose, *parts)[: MAX_ROWS + 1])
        if len(found) > MAX_ROWS:
            return {}  # The changes don't single out their rows.
    keys = defaultdict(list)
    for values in found:
        if not (whose and values[0] is None):
            keys[values[0] if whose else None].append(tuple(values[len(whose) :]))
    return keys
