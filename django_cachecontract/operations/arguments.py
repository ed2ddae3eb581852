"""Turns what an operator types into contracts, models and tenants."""

from __future__ import annotations

from django.apps import apps
from django.db.models import Model

from ..conf import suggest
from ..contracts import registry
from ..contracts.contract import Contract
from ..contracts.keys import KeyField
from ..exceptions import InvalidKey

ContractReference = Contract | str
#: In a tenant's place: a cached query that may hold the rows of any tenant.
ANY_TENANT = "*"


def find_contract(reference: ContractReference, *, or_counter: bool = False) -> Contract:
    return (
        registry.find(reference, or_counter=or_counter) if isinstance(reference, str) else reference
    )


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
    try:
        return registry.tenant_id(tenant)
    except InvalidKey as error:
        model = registry.tenant_model()
        raise ValueError(
            f"Name the tenant by the primary key of its {model and model._meta.label}. "
            f"{tenant!r} can't be one."
        ) from error


def find_key(contract: Contract, key: object) -> tuple[object, ...]:
    """The key's values, as the contract takes them."""
    given = tuple(key) if isinstance(key, tuple | list) else (key,)
    fields = getattr(contract, "key_fields", ())
    for part, value in zip(fields, given, strict=False):
        try:
            part.normalise(value)
        except InvalidKey as error:
            kind = part.target.description % vars(part.target)
            raise ValueError(
                f"{value!r} can't be the {part.field.name} of {contract.label} ({kind})."
            ) from error
    return contract.identify(given)[0]


def find_erased(
    tenant: object, model: type[Model] | str | None, pk: object
) -> tuple[object, type[Model] | None]:
    """The tenant's id, or else the row's model."""
    if (tenant is None) == (model is None) or (model is None) != (pk is None):
        raise ValueError("Name either a tenant, or a model and a primary key.")
    if model is None:
        return find_tenant(tenant), None
    found, given = find_model(model), pk if isinstance(pk, tuple | list) else [pk]
    label, fields = found._meta.label, found._meta.pk_fields
    if len(given) != len(fields):
        raise ValueError(f"The primary key of {label} has {len(fields)} value(s).")
    for field, value in zip(fields, given, strict=True):
        try:
            KeyField(field, label).normalise(value)
        except InvalidKey as error:
            raise ValueError(f"{value!r} can't be the {field.name} of {label}.") from error
    return None, found
