"""Cached reads in the shapes that views need: a row or a 404, and the relations of a list."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

from asgiref.sync import sync_to_async
from django.db import router
from django.db.models import ForeignKey, Manager, ManyToOneRel, Model
from django.http import Http404

from .compat.filters import filters_of, gives_plain_rows, has_same_filters
from .compat.relations import loaded_relations, set_prefetched
from .conf import suggest
from .context import active_tenant
from .contracts.managers import filters_by_scope
from .contracts.model_contract import ModelContract
from .exceptions import InvalidKey
from .planning.plans import rows_of

if TYPE_CHECKING:
    from .reads.reader import Reader

Row = TypeVar("Row", bound=Model)


def get_or_404(reader: Reader[Row], *key: object) -> Row:
    """The row of a ``CachedRow``. An impossible key, such as "abc" for a pk, is a 404 too."""
    with _absence_as_404(reader, key):
        return reader.get(*key)


async def aget_or_404(reader: Reader[Row], *key: object) -> Row:
    with _absence_as_404(reader, key):
        return await reader.aget(*key)


@contextmanager
def _absence_as_404(reader: Reader[Any], key: tuple[object, ...]) -> Iterator[None]:
    contract = _contract(reader)
    if not contract.is_row:
        raise TypeError(f"get_or_404() takes a CachedRow, and {contract.label} isn't one.")
    message = f"No {contract.model._meta.object_name} matches the given query."
    try:
        contract.identify(key)
    except InvalidKey:
        # Visitors choose the text in a URL. Any other bad key is the view's own mistake.
        if len(key) == len(contract.key_fields) and any(isinstance(part, str) for part in key):
            raise Http404(message) from None
        raise
    try:
        yield
    except contract.model.DoesNotExist:  # type: ignore[attr-defined]
        raise Http404(message) from None


def prefetch_cached(
    instances: Iterable[Row], relation: str, reader: Reader[Any], *, to_attr: str | None = None
) -> list[Row]:
    """Fill a foreign key, or its reverse, from a contract in one batch. Returns the instances."""
    instances, contract = list(instances), _contract(reader)
    if not instances:
        return instances
    link = _relation(instances, relation)
    foreign_key = link.field if isinstance(link, ManyToOneRel) else link
    ours, theirs = foreign_key, foreign_key.target_field
    if link is not foreign_key:
        ours, theirs = theirs, ours  # type: ignore[assignment]
    _check_fit(contract, link, theirs, to_attr)
    _check_database(contract, instances)
    if link.one_to_many and not to_attr and _is_scoped_otherwise(contract, link.related_model):
        return instances

    # A row that is already there may have been edited or locked, so a copy mustn't replace it.
    unfilled = [each for each in instances if to_attr or not _is_filled(each, link, relation)]
    keys = [getattr(instance, ours.attname) for instance in unfilled]
    found = reader.get_many(key for key in keys if key is not None)
    for instance, key in zip(unfilled, keys, strict=True):
        value = None if key is None else found.get(contract.key_fields[0].normalise(key))
        if link.one_to_many:
            value = list(value or ())
            for row in value:
                foreign_key.set_cached_value(row, instance)
        elif value is not None and link.one_to_one:
            link.remote_field.set_cached_value(value, instance)
        if to_attr:
            setattr(instance, to_attr, value)
        elif value is None:
            continue  # The contract may only be hiding the row, so the ORM decides if it is asked.
        elif link.one_to_many:
            set_prefetched(instance, relation, value)
        else:
            link.set_cached_value(instance, value)
    return instances


async def aprefetch_cached(
    instances: Iterable[Row], relation: str, reader: Reader[Any], *, to_attr: str | None = None
) -> list[Row]:
    return await sync_to_async(prefetch_cached)(instances, relation, reader, to_attr=to_attr)


def _contract(reader: Reader[Any]) -> ModelContract:
    contract = getattr(reader, "contract", None)
    if not isinstance(contract, ModelContract):
        raise TypeError(f"Give a contract as Model.cached.name, not {reader!r}.")
    return contract


def _relation(instances: Sequence[Model], name: str) -> ForeignKey[Any, Any] | ManyToOneRel:
    first = instances[0]
    if not (isinstance(first, Model) and all(isinstance(each, type(first)) for each in instances)):
        raise TypeError("prefetch_cached() takes instances of one model.")
    known = {
        str(field.accessor_name if isinstance(field, ManyToOneRel) else field.name): field
        for field in first._meta.get_fields()
        if isinstance(field, ForeignKey | ManyToOneRel)
    }
    if name not in known:
        label, hint = first._meta.label, suggest(name, list(known))
        raise ValueError(f"{label} has no foreign key, or reverse of one, named {name!r}. {hint}")
    return known[name]


def _is_filled(instance: Model, link: Any, name: str) -> bool:
    return bool(
        name in loaded_relations(instance) if link.one_to_many else link.is_cached(instance)
    )


def _check_fit(contract: ModelContract, link: Any, key: Any, to_attr: str | None) -> None:
    if not (
        (contract.is_list if link.one_to_many else contract.is_row)
        and issubclass(contract.model, link.related_model)
        and [part.field for part in contract.key_fields] == [key]
    ):
        kind = "CachedList" if link.one_to_many else "CachedRow"
        raise ValueError(
            f"This relation needs a {kind} of {link.related_model._meta.label} that is keyed by "
            f"{key.name!r}, and {contract.label} isn't one."
        )
    if to_attr and hasattr(link.model, to_attr):
        raise ValueError(
            f"to_attr={to_attr!r} is already an attribute of {link.model._meta.label}."
        )
    if link.one_to_many and not to_attr and not _is_whole_relation(contract, link.related_model):
        raise ValueError(
            f"{contract.label} may not hold the rows that {link.accessor_name}.all() does, because "
            "of a condition, a limit or a manager. Name an attribute for its list with to_attr."
        )


def _is_whole_relation(contract: ModelContract, model: type[Model]) -> bool:
    declared, default = contract.declaration, model._default_manager
    unfiltered = type(default).get_queryset is Manager.get_queryset or filters_by_scope(default)
    same_manager = declared.manager == default.name or (declared.manager is None and unfiltered)
    return same_manager and declared.condition is None and contract.limit is None


def _is_scoped_otherwise(contract: ModelContract, model: type[Model]) -> bool:
    """Whether the relation's manager now filters by something other than the contract's tenant."""
    if not filters_by_scope(model._default_manager):
        return False
    rows = model._default_manager.all()
    if not gives_plain_rows(rows):
        return True
    own = rows_of(contract, contract.scoped and active_tenant())
    return bool(filters_of(rows)) and not has_same_filters(rows, own)


def _check_database(contract: ModelContract, instances: Sequence[Model]) -> None:
    alias = router.db_for_write(contract.model)
    for instance in {instance._state.db: instance for instance in instances}.values():
        if (other := router.db_for_write(contract.model, instance=instance)) != alias:
            raise ValueError(f"{contract.label} reads {alias!r}, but these rows are in {other!r}.")
