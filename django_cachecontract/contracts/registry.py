"""Every contract in the project, by model and by label."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from typing import Any, TypeVar

from django.apps import apps
from django.db.models import Model

from ..conf import on_reset, suggest
from ..exceptions import InvalidContract
from .contract import Contract
from .declarations import CachedList, CachedRow, CachedValue, ModelDeclaration
from .keys import KeyField
from .model_contract import ModelContract

AnyContract = TypeVar("AnyContract", bound=Contract)

_declared: dict[type[Model], list[Any]] = {}
_name_taken: set[type[Model]] = set()
#: Contracts that belong to no model, by label.
_standalone: dict[str, Callable[[], Contract]] = {}
#: Changes whenever what is derived from the registry must be derived again.
revision = 0


def add(model: type[Model], declarations: Iterable[Any], *, name_is_free: bool) -> None:
    own = _declared.setdefault(model, [])
    own.extend([new for new in declarations if not any(new is old for old in own)])
    if not name_is_free:
        _name_taken.add(model)
    _forget()


def add_standalone(label: str, make: Callable[[], Contract]) -> Callable[[], Contract]:
    """Add a contract that belongs to no model. Returns a function that gives its terms."""
    _standalone[label] = make
    _forget()
    return partial(_resolve_standalone, label)


def declared_for(model: type[Model]) -> dict[str, ModelDeclaration]:
    """A model's declarations by name. A proxy has those of the model that it stands for too."""
    parent = model._meta.proxy_for_model
    own = {d.name: d for d in _declared.get(model, ()) if isinstance(d, ModelDeclaration)}
    return {**(declared_for(parent) if parent else {}), **own}


@cache
def resolve(model: type[Model], name: str) -> ModelContract:
    """The contract's validated terms. Servers don't run checks, so reads validate here too."""
    contract = _terms(model, name)
    if sum(getattr(other, "name", None) == name for other in _declared.get(model, ())) > 1:
        raise contract.mistake("E002", "is declared twice", "Give each contract its own name.")
    tenants = tenant_model()
    if tenants and contract.scoped and contract.tenant_model is not tenants:
        what = f"leads to {contract.tenant_model!r}, but the tenant model is {tenants._meta.label}"
        raise contract.mistake("E006", what, "All tenant fields must point to one model.")
    return _with_tenancy_checked(contract)


def _with_tenancy_checked(contract: AnyContract) -> AnyContract:
    tenants = tenant_model()
    for model, field in contract.depends.items():
        if field and tenants and field.related_model._meta.concrete_model is not tenants:
            raise contract.wrongly_narrowed(model)
    if tenants and not contract.scoped and not contract.approved_by:
        for held in [*contract.models_held(), *contract.depends]:
            if _points_to(held, tenants, set()):
                what = f"is SHARED, but {held._meta.label} rows belong to a {tenants._meta.label}"
                hint = "Name the tenant field, or set approved_by to who decided to share them."
                raise contract.mistake("E007", what, hint)
    return contract


@cache
def _terms(model: type[Model], name: str) -> ModelContract:
    return ModelContract(model, declared_for(model)[name])


@cache
def _resolve_standalone(label: str) -> Contract:
    return _with_tenancy_checked(_standalone[label]())


def _points_to(model: type[Model], target: type[Model], seen: set[type[Model]]) -> bool:
    seen.add(model)
    parents = [
        field.related_model._meta.concrete_model or field.related_model
        for field in model._meta.concrete_fields
        if field.related_model
    ]
    return target in parents or any(_points_to(p, target, seen) for p in parents if p not in seen)


def _installed() -> list[type[Model]]:
    return [model for model in _declared if model._meta.apps is apps and not model._meta.swapped]


def _attempts() -> Iterator[tuple[type[Model] | None, Contract | InvalidContract]]:
    makers: list[tuple[type[Model] | None, Callable[[], Contract]]] = [
        (model, partial(resolve, model, name))
        for model in _installed()
        for name in dict.fromkeys(d.name for d in _declared[model] if _is_usable(d))
    ]
    makers += [(None, partial(_resolve_standalone, label)) for label in _standalone]
    for model, make in makers:
        try:
            yield model, make()
        except InvalidContract as mistake:
            yield model, mistake


def _is_usable(declaration: Any) -> bool:
    return (
        isinstance(declaration, CachedRow | CachedList | CachedValue)
        and isinstance(declaration.name, str)
        and declaration.name.isidentifier()
        and not declaration.name.startswith("_")
    )


@cache
def contracts() -> dict[str, Contract]:
    """The valid contracts, by label."""
    found = [result for _, result in _attempts() if isinstance(result, Contract)]
    return {contract.label: contract for contract in sorted(found, key=lambda c: c.label)}


def mistakes() -> Iterator[tuple[type[Model] | None, InvalidContract]]:
    for model in _installed():
        label = model._meta.label
        if model in _name_taken:
            message = f"{label} already has an attribute named 'cached'."
            yield model, InvalidContract("E011", message, "Rename it, to make room for contracts.")
        if not all(map(_is_usable, _declared[model])):
            message = f"{label} declares something that isn't a named contract."
            hint = "List CachedRow, CachedList or CachedValue, each named like an attribute."
            yield model, InvalidContract("E002", message, hint)
    for owner, result in _attempts():
        if isinstance(result, InvalidContract):
            yield owner, result


def find(label: str) -> Contract:
    """The contract named ``app.Model.name``, in any letter case."""
    known = contracts()
    matches = [known[label]] if label in known else []
    matches = matches or [c for name, c in known.items() if name.lower() == label.strip().lower()]
    if len(matches) != 1:
        raise LookupError(f"There is no contract {label!r}. {suggest(label, list(known))}")
    return matches[0]


@cache
def tenant_model() -> type[Model] | None:
    """The model that most tenant fields point to. Those that point elsewhere are mistakes."""
    votes = []
    for model in _installed():
        for name in declared_for(model):
            try:
                votes.append(_terms(model, name).tenant_model)
            except InvalidContract:
                continue
    return max(dict.fromkeys(filter(None, votes)), key=votes.count, default=None)


@cache
def tenant_field() -> KeyField | None:
    model = tenant_model()
    return KeyField(model._meta.pk, f"The tenant ({model._meta.label})") if model else None


def tenant_id(tenant: object) -> object:
    """One spelling of a tenant, given as an instance or a primary key."""
    if tenant is None:
        return None
    if field := tenant_field():
        return field.normalise(tenant)
    return str(getattr(tenant, "pk", tenant))


@on_reset
def _forget() -> None:
    global revision
    revision += 1
    for derived in (resolve, _terms, _resolve_standalone, contracts, tenant_model, tenant_field):
        derived.cache_clear()
