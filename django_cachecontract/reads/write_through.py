"""Refills a row's entry after the commit that changed it.

The refill is an ordinary read, made after delivery, so it is stamped like any other load and can't
reopen the race between a fill and a later write.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from django.db import connections, router
from django.db.models import Q, QuerySet

from ..context import detached
from ..declarations import registry
from ..declarations.changes import Change
from ..declarations.model_terms import ModelContract
from ..declarations.tables import table_name
from ..stores import counters
from ..stores.transactions import Transaction
from .reader import reader_for

#: A commit that changes more rows than this refills none: it would only slow the writer.
MAX_ROWS = 50


@lru_cache(maxsize=1)
def _contracts_by_table(revision: int) -> dict[str, list[ModelContract]]:
    found = defaultdict(list)
    for contract in registry.contracts().values():
        # What varies by user or locale has no one entry to refill.
        if isinstance(contract, ModelContract) and contract.write_through and not contract.vary:
            found[table_name(contract.model._meta.db_table)].append(contract)
    return dict(found)


def refill(using: str, changes: Sequence[Change], **kwargs: object) -> None:
    for table, contracts in _contracts_by_table(registry.revision).items():
        written = [c for c in changes if c.table == table and c.columns and c.verb != "DELETE"]
        if 0 < sum(len(change.rows) for change in written) <= MAX_ROWS:
            for contract in contracts:
                # One raw statement can commit, begin again and write more.
                by_hand = Transaction.of(connections[using]).by_hand
                if router.db_for_write(contract.model) == using and not by_hand:
                    _refill(contract, using, written)


def _refill(contract: ModelContract, using: str, changes: list[Change]) -> None:
    attnames = {str(f.column).lower(): f.attname for f in contract.model._meta.concrete_fields}
    needed = [part.field.attname for part in contract.key_fields]
    whose = [contract.tenant_lookup] if contract.scoped else []
    rows = [
        dict(zip(map(attnames.get, c.columns), row, strict=True)) for c in changes for row in c.rows
    ]
    direct = [field.attname for field in contract.tenant_path if field.target_field.primary_key]
    if len(direct) == len(contract.tenant_path) == len(whose) and all(
        row.keys() >= {*direct, *needed} for row in rows
    ):
        found: Any = [[row[name] for name in direct + needed] for row in rows]
    else:
        matching = Q(*(Q(*row.items()) for row in rows), _connector=Q.OR)
        found = QuerySet(contract.model).using(using).filter(matching).values_list(*whose, *needed)
        found = found[:MAX_ROWS]
    keys = defaultdict(list)
    for values in found:
        keys[values[0] if whose else None].append(tuple(values[len(whose) :]))
    for tenant_id, wanted in keys.items():
        if tenant_id is not None or not contract.scoped:
            with detached(tenant_id):
                reader_for(contract).refresh(wanted, within=0)
            counters.of(contract.label).events["written_through"] += 1
