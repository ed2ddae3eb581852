"""Every contract in the project, by model and by label.

A declaration is turned into a contract once. A later declaration renews only the indexes, so the
contracts that exist, and everything that was prepared for them, stay as they are.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar

from django.apps import apps
from django.db.models import Model

from ..conf import config, on_reset, suggest
from ..exceptions import InvalidContract
from .contract import Contract
from .declarations import CachedList, CachedQueries, CachedRow, CachedValue, Declaration
from .keys import AnyField, KeyField, concrete
from .model_contract import ModelContract
from .policy import Policy, find_model, model_labels, read_policy
from .queries_contract import QueriesContract
from .repeats import is_repeat
from .table_contract import TableContract
from .tenancy import kind_of_id, path_to_tenant

AnyContract = TypeVar("AnyContract", bound=Contract)


class Kind(NamedTuple):
    #: Takes a model and a declaration.
    contract: Callable[[type[Model], Any], TableContract]
    #: The dotted path of the class behind ``Model.cached.name``, which takes a function that gives
    #: the contract. It is a path because readers import models, which can't be done so early.
    reader: str | None


_KEYED = Kind(ModelContract, "django_cachecontract.reads.reader.Reader")
#: What a model may declare, by the class of the declaration.
kinds: dict[type[Declaration], Kind] = {
    CachedRow: _KEYED,
    CachedList: _KEYED,
    CachedValue: Kind(ModelContract, "django_cachecontract.reads.value_reader.ValueReader"),
    CachedQueries: Kind(QueriesContract, None),
}

_declared: dict[type[Model], list[Any]] = {}
_name_taken: set[type[Model]] = set()
#: Contracts that belong to no model, by label.
_standalone: dict[str, Callable[[], Contract]] = {}
#: Rises whenever there may be other contracts than before.
revision = 0


def add(model: type[Model], declarations: Iterable[Any], *, name_is_free: bool) -> None:
    own = _declared.setdefault(model, [])
    # Tests that change or isolate apps run ready() again, which declares nothing new.
    own.extend([new for new in declarations if not any(is_repeat(old, new) for old in own)])
    if not name_is_free:
        _name_taken.add(model)
    note_change()


def add_standalone(label: str, make: Callable[[], Contract]) -> Callable[[], Contract]:
    """Add a contract that belongs to no model. Returns a function that gives it."""
    global revision
    _standalone[label] = make
    contracts.cache_clear()
    revision += 1
    return partial(_resolve_standalone, label)


def kind_of(declaration: object) -> Kind:
    return next(kind for known, kind in kinds.items() if isinstance(declaration, known))


def _is_usable(declaration: Any) -> bool:
    name = getattr(declaration, "name", None)
    is_attribute = isinstance(name, str) and name.isidentifier() and not name.startswith("_")
    return is_attribute and isinstance(declaration, tuple(kinds))


def declared_for(model: type[Model]) -> dict[str, Declaration]:
    """A model's declarations by name. A proxy has those of the model that it stands for too."""
    parent = model._meta.proxy_for_model
    own = {each.name: each for each in _declared.get(model, ()) if _is_usable(each)}
    return {**(declared_for(parent) if parent else {}), **own}


def resolve(model: type[Model], name: str) -> TableContract:
    """The contract's validated terms. Servers don't run checks, so reads validate here too."""
    return _resolve(model, declared_for(model)[name])


def _resolve(model: type[Model], declaration: Declaration) -> TableContract:
    if isinstance(declaration, CachedQueries) and declaration.tenant is None:
        contract: TableContract = _with_inferred_tenant(model, declaration, tenant_model())
    else:
        contract = _built(model, declaration)
    for other in _declared.get(model, ()):
        both_queries = isinstance(other, CachedQueries) and isinstance(declaration, CachedQueries)
        is_rival = both_queries or getattr(other, "name", None) == declaration.name
        if is_rival and other is not declaration and _owns(model, declaration):
            raise contract.mistake("E002", "is declared twice", "Give each contract its own name.")
    _check_tenancy(contract, tenant_model(), tenant_field())
    return contract


def _owns(model: type[Model], declaration: Declaration) -> bool:
    """Whether it isn't only inherited by a proxy."""
    return not model._meta.proxy or declaration in _declared.get(model, ())


def _resolve_standalone(label: str) -> Contract:
    contract = _built_standalone(_standalone[label])
    _check_tenancy(contract, tenant_model(), tenant_field())
    return contract


@cache
def _built(model: type[Model], declaration: Declaration) -> TableContract:
    return kind_of(declaration).contract(model, declaration)


_with_inferred_tenant = cache(QueriesContract)


@cache
def _built_standalone(make: Callable[[], Contract]) -> Contract:
    return make()


@cache
def _check_tenancy(contract: Contract, tenants: type[Model] | None, ids: KeyField | None) -> None:
    if isinstance(contract, TableContract) and contract.scoped and ids:
        if column := contract.tenant_column:
            if kind_of_id(column) != kind_of_id(ids.field):
                what = f"has the tenant {column.name!r}, which is no relation and holds other ids"
                hint = f"A tenant's id is {kind_of_id(ids.field)}, as in {ids.field}."
                raise contract.mistake("E006", what, hint)
        elif tenants and contract.tenant_model is not tenants:
            what = f"leads to {contract.tenant_model!r}, but the tenant model is"
            hint = "All tenant fields must point to one model."
            raise contract.mistake("E006", f"{what} {tenants._meta.label}", hint)
    for model, path in contract.depends.items():
        if path and not _holds_tenant_id(model, path[-1]):
            raise contract.wrongly_narrowed(model)
    if not contract.scoped and not contract.approved_by:
        for held in filter(holds_tenant_rows, [*contract.models_held(), *contract.depends]):
            owner = tenants._meta.label if tenants else "tenant"
            what = f"is SHARED, but {held._meta.label} rows belong to a {owner}"
            hint = "Name the tenant field, or set approved_by to who decided to share them."
            raise contract.mistake("E007", what, hint)


def _holds_tenant_id(model: type[Model], field: AnyField) -> bool:
    """In a project that names no tenant model, any column may."""
    tenants = tenant_model()
    if field.related_model:
        return not tenants or concrete(field.related_model) is tenants
    return not tenants or field in _tenant_columns().values()


def _installed() -> list[type[Model]]:
    return [model for model in _declared if model._meta.apps is apps and not model._meta.swapped]


@cache
def policy() -> Policy:
    """What ``CACHECONTRACT["QUERIES"]`` declares and skips."""
    own = {
        concrete(model)
        for model in _installed()
        if any(isinstance(each, CachedQueries) for each in _declared[model])
    }
    try:
        return read_policy(own)
    except InvalidContract:
        return Policy()  # The settings themselves are mistaken, and a check says so.


def _on_models() -> Iterator[tuple[type[Model], Declaration]]:
    for model in _installed():
        for declaration in {d.name: d for d in _declared[model] if _is_usable(d)}.values():
            yield model, declaration
    yield from policy().declarations.items()


def _attempts() -> Iterator[tuple[type[Model] | None, Contract | InvalidContract]]:
    makers: list[tuple[type[Model] | None, Callable[[], Contract]]] = [
        (model, partial(_resolve, model, declaration)) for model, declaration in _on_models()
    ]
    makers += [(None, partial(_resolve_standalone, label)) for label in _standalone]
    for model, make in makers:
        try:
            yield model, make()
        except InvalidContract as mistake:
            yield model, mistake


@cache
def contracts() -> dict[str, Contract]:
    """The valid contracts that keep values in the cache, by label."""
    return {label: each for label, each in of_kind(Contract).items() if each.has_entries}


def of_kind(kind: type[AnyContract]) -> dict[str, AnyContract]:
    """The valid contracts of one class, by label."""
    found = {result.label: result for _, result in _attempts() if isinstance(result, kind)}
    return dict(sorted(found.items()))


@cache
def query_contracts() -> Mapping[type[Model], tuple[QueriesContract, ...]]:
    """For each model whose table may be read from the cache, the contracts that say so.

    A model or its proxy has one. An automatic many-to-many table has those of both its ends.
    """
    found: dict[type[Model], tuple[QueriesContract, ...]] = {
        concrete(contract.model): (contract,)
        for contract in contracts().values()
        if isinstance(contract, QueriesContract)
    }
    for model in apps.get_models(include_auto_created=True) if found else ():
        meta = model._meta
        if meta.proxy and concrete(model) in found:
            found[model] = found[concrete(model)]
        elif meta.auto_created and model not in found and model not in policy().skipped:
            ends = [concrete(key.related_model) for key in meta.fields if key.related_model]
            if all(end in found for end in ends):
                found[model] = tuple(dict.fromkeys(found[end][0] for end in ends))
    return found


def mistakes() -> Iterator[tuple[type[Model] | None, InvalidContract]]:
    try:
        tenant_model()
    except InvalidContract as mistake:
        yield None, mistake
        return  # Every contract would repeat it.
    for wrong in policy().mistakes:
        yield None, wrong
    for model in _installed():
        label = model._meta.label
        if model in _name_taken:
            message = f"{label} already has an attribute named 'cached'."
            yield model, InvalidContract("E011", message, "Rename it, to make room for contracts.")
        if not all(map(_is_usable, _declared[model])):
            message = f"{label} declares something that isn't a named contract."
            names = ", ".join(kind.__name__ for kind in kinds)
            hint = f"List any of {names}, each named like an attribute."
            yield model, InvalidContract("E002", message, hint)
    for owner, result in _attempts():
        if isinstance(result, InvalidContract):
            yield owner, result


def find(label: str, *, or_counter: bool = False) -> Contract:
    """The contract named ``app.Model.name``, in any letter case."""
    known = of_kind(Contract) if or_counter else contracts()
    matches = [known[label]] if label in known else []
    matches = matches or [c for name, c in known.items() if name.lower() == label.strip().lower()]
    if len(matches) != 1:
        raise LookupError(f"There is no contract {label!r}. {suggest(label, list(known))}")
    return matches[0]


def _naming_a_tenant() -> Iterator[TableContract]:
    for model, declaration in _on_models():
        with suppress(InvalidContract):
            yield _built(model, declaration)


@cache
def tenant_model() -> type[Model] | None:
    """``TENANT_MODEL``, or else the model that most tenant fields point to."""
    if (named := config().TENANT_MODEL) is not None:
        if model := find_model(named):
            return concrete(model)
        message = f"CACHECONTRACT['TENANT_MODEL'] is {named!r}, which isn't an installed model."
        raise InvalidContract("E021", message, suggest(named, model_labels()))
    votes = Counter(filter(None, (contract.tenant_model for contract in _naming_a_tenant())))
    return max(votes, key=votes.__getitem__, default=None)


@cache
def tenant_field() -> KeyField | None:
    """What spells a tenant's id: the tenant model's primary key, or a column that holds one."""
    if model := tenant_model():
        return _key_field(model._meta.pk, f"The tenant ({model._meta.label})")
    column = next(iter(_tenant_columns().values()), None)
    return _key_field(column, "The tenant") if column else None


_key_field = cache(KeyField)


@cache
def _tenant_columns() -> dict[type[Model], AnyField]:
    """The plain columns that contracts name as their tenant, by the model that has them."""
    columns = filter(None, (contract.tenant_column for contract in _naming_a_tenant()))
    return {column.model: column for column in columns}


def tenant_column_of(model: type[Model]) -> AnyField | None:
    """The column of the model's own table that holds its tenant's id, if one does."""
    tenants, fields = tenant_model(), concrete(model)._meta.local_concrete_fields
    keys = (f for f in fields if f.related_model and concrete(f.related_model) is tenants)
    return _tenant_columns().get(concrete(model)) or next(keys, None)


def holds_tenant_rows(model: type[Model]) -> bool:
    """Whether its rows lead to a tenant. The tenants themselves are anyone's to list."""
    tenants = tenant_model()
    if tenants and path_to_tenant(model, tenants) not in (None, "pk"):
        return True
    return any(path_to_tenant(model, owner) for owner in _tenant_columns())


def tenant_id(tenant: object) -> object:
    """One spelling of a tenant, given as an instance or a primary key."""
    if tenant is None:
        return None
    field = tenant_field()
    if field is None:
        return str(getattr(tenant, "pk", tenant))
    if type(tenant) is field.clean_type:
        return tenant
    return field.normalise(tenant if tenant_model() else getattr(tenant, "pk", tenant))


def note_change() -> None:
    """Renew the indexes, since a model or a declaration was added."""
    global revision
    for index in (policy, contracts, query_contracts, tenant_model, tenant_field, _tenant_columns):
        index.cache_clear()
    revision += 1


@on_reset
def _forget() -> None:
    for built in (_built, _with_inferred_tenant, _built_standalone, _check_tenancy):
        built.cache_clear()
    note_change()
