"""Turns what an operator types into contracts, models and tenants."""

from __future__ import annotations

from django.apps import apps
from django.db.models import Model

from ..conf import suggest
from ..declarations import registry
from ..declarations.terms import Contract

ContractReference = Contract | str


def find_contract(reference: ContractReference) -> Contract:
    return registry.find(reference) if isinstance(reference, str) else reference


def find_contracts(reference: ContractReference | None) -> list[Contract]:
    """The contract that is named, or else all of them."""
    return list(registry.contracts().values()) if reference is None else [find_contract(reference)]


def find_model(reference: type[Model] | str) -> type[Model]:
    if not isinstance(reference, str):
        return reference
    known = {model._meta.label: model for model in apps.get_models(include_auto_created=True)}
    for label, model in known.items():
        if label.lower() == reference.strip().lower():
            return model
    raise LookupError(f"There is no model {reference!r}. {suggest(reference, list(known))}")


def find_tenant(tenant: object, contract: Contract | None = None) -> object:
    """The tenant's id. It needn't exist any more."""
    if tenant is not None and contract and not contract.scoped:
        raise ValueError(f"{contract.label} is SHARED, so its entries belong to no tenant.")
    return registry.tenant_id(tenant)
