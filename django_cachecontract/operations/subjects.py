"""Says which tenant or row an operator has named, as the database has it now.

A tenant or a row that doesn't exist can still be purged and erased, since it may have been deleted.
But it is more often a typing mistake, so the operator must be told.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from django.db import router
from django.db.models import Model, QuerySet
from django.utils.text import Truncator

from ..context import bypass, detached
from ..contracts import registry
from ..contracts.contract import Contract
from ..contracts.model_contract import ModelContract
from ..reads.reader import reader_for
from .arguments import find_erased, find_key, find_tenant

_CHECK = "If it wasn't deleted, check what you typed."


class Subject(NamedTuple):
    text: str
    exists: bool


def of_purge(contract: Contract | None, tenant: object, key: object) -> list[Subject]:
    tenant_id = find_tenant(tenant, contract)
    found = _tenant(tenant_id)
    if key is not None and isinstance(contract, ModelContract) and not contract.vary:
        found += _key(contract, tenant_id, find_key(contract, key))
    return found


def of_erasure(tenant: object, model: type[Model] | str | None, pk: object) -> list[Subject]:
    tenant_id, row_model = find_erased(tenant, model, pk)
    if row_model is None:
        return _tenant(tenant_id)
    values = list(pk) if isinstance(pk, tuple | list) else [pk]
    return [_row("row", row_model, tuple(values) if len(values) > 1 else values[0], None)]


def _tenant(tenant_id: object) -> list[Subject]:
    model = registry.tenant_model()
    return [] if tenant_id is None or not model else [_row("tenant", model, tenant_id, tenant_id)]


def _row(role: str, model: type[Model], pk: object, tenant_id: object) -> Subject:
    with detached(tenant_id), bypass():
        # No manager, which could hide the row.
        row = QuerySet(model, using=router.db_for_write(model)).filter(pk=pk).first()
        if row is None:
            return Subject(f"There is no {role} {model._meta.label} {pk}. {_CHECK}", False)
        return Subject(f"The {role} is {model._meta.label} {pk}, {_name(row)}.", True)


def _key(contract: ModelContract, tenant_id: object, key: Sequence[object]) -> list[Subject]:
    if not (contract.is_row or contract.is_list):
        return []  # Every key has a value, and computing it may be slow.
    with detached(tenant_id), bypass():
        [value] = reader_for(contract).get_many([tuple(key)]).values() or [None]
        if not value:
            whose = " for this tenant" if contract.scoped else ""
            return [Subject(f"No row has this key{whose}. {_CHECK}", False)]
        if contract.is_list:
            return [Subject(f"Rows with this key: {len(value):,}.", True)]
        name = "" if contract.sensitive else f", {_name(value)}"
        return [Subject(f"The row is {value._meta.label} {value.pk}{name}.", True)]


def _name(row: Model) -> str:
    try:
        text = str(row)
    except Exception as error:  # The application's own code mustn't block a purge.
        return f"whose name raised {type(error).__name__}"
    return (
        f"\N{LEFT DOUBLE QUOTATION MARK}{Truncator(text).chars(80)}\N{RIGHT DOUBLE QUOTATION MARK}"
    )
