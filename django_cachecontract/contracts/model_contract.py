"""The terms of a contract on a model: its key, its tenant and its query."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from django.core.exceptions import FieldError
from django.db import models
from django.db.models import Model, Q, QuerySet
from django.db.models.functions import Now, Random

from ..compat.filters import does_more_than_build_rows
from ..conf import positive_number, suggest
from ..exceptions import InvalidKey
from .contract import as_tuple
from .declarations import CachedList, CachedRow, CachedValue, ModelDeclaration
from .keys import AnyField, KeyField
from .managers import (
    filters_by_scope,
    follows_language,
    has_own_base_manager,
    trying_a_manager,
    unfiltered_rows,
)
from .table_contract import TableContract

MAX_LIST_ROWS = 10_000


class ModelContract(TableContract):
    """A ``CachedRow``, ``CachedList`` or ``CachedValue``."""

    declaration: ModelDeclaration

    def __init__(self, model: type[Model], declaration: ModelDeclaration) -> None:
        super().__init__(model, declaration)
        self.is_row = isinstance(declaration, CachedRow)
        self.is_list = isinstance(declaration, CachedList)
        self.loader = getattr(declaration, "loader", None)
        self.is_computed = self.loader is not None
        self.write_through: bool = getattr(declaration, "write_through", False)
        self.existence_filter: bool = getattr(declaration, "existence_filter", False)
        self.select_related: tuple[str, ...] = as_tuple(getattr(declaration, "select_related", ()))
        self.key_fields = [KeyField(field, self.label) for field in self._key_fields()]
        self.plain_key_type = self.key_fields[0].clean_type if len(self.key_fields) == 1 else None
        self.order_by = self._ordering() if self.is_list else ()
        self.limit = self._limit()
        self.defer = tuple(map(self._deferred, as_tuple(getattr(declaration, "defer", ()))))
        if isinstance(declaration, CachedValue) and not callable(self.loader):
            raise self.mistake("E005", "has no loader", "Give a function that takes a queryset.")
        if self.is_row and not self._key_is_unique():
            hint = "Add a UniqueConstraint on the key and the tenant, or use CachedList."
            raise self.mistake("E003", "has a key that isn't unique within its tenant", hint)
        self._check_query()
        self.guard_access_data()
        #: Whether the SQL can't be compiled once, or its rows don't simply become instances.
        self.needs_queryset = False
        if self.has_entries and (declaration.manager or has_own_base_manager(model)):
            self._follow_manager()
        # A custom field may be an encrypted one.
        self.may_store_keys = not self.vary and all(part.is_built_in for part in self.key_fields)

    def identify(self, key: tuple[Any, ...]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        fields = self.key_fields
        if len(key) == 1 and type(key[0]) is self.plain_key_type:
            return key, key
        if len(key) == 1 and isinstance(key[0], tuple | list):
            key = tuple(key[0])
        elif len(key) == 1 < len(fields) and isinstance(key[0], self.model):
            key = tuple(getattr(key[0], part.field.attname) for part in fields)
        if len(key) != len(fields):
            names = ", ".join(part.field.name for part in fields) or "no values"
            raise InvalidKey(f"{self.label} is keyed by ({names}), but got {len(key)} value(s).")
        key = tuple([part.normalise(value) for part, value in zip(fields, key, strict=True)])
        return key, tuple([part.plain(value) for part, value in zip(fields, key, strict=True)])

    def all_rows(self) -> QuerySet[Any]:
        if self.declaration.manager is not None:
            return self.model._meta.managers_map[self.declaration.manager].all()
        return unfiltered_rows(self.model) if self.needs_queryset else QuerySet(self.model)

    @property
    def uses_manager(self) -> bool:
        return self.declaration.manager is not None or self.needs_queryset

    def shaped(self, rows: QuerySet[Any]) -> QuerySet[Any]:
        """Apply the condition, joins and order to rows already filtered by tenant and key."""
        if self.declaration.condition is not None:
            rows = rows.filter(self.declaration.condition)
        if self.select_related:
            rows = rows.select_related(*self.select_related)
        if self.defer:
            rows = rows.defer(*self.defer)
        return rows if self.loader else rows.order_by(*self.order_by)

    def _key_fields(self) -> Iterator[AnyField]:
        for name in as_tuple(self.declaration.key):
            field = self.column(self.model, name, "key")
            if isinstance(field, models.JSONField) or hasattr(field, "base_field"):
                hint = "Key by columns that hold one value each."
                raise self.mistake("E001", f"is keyed by the structured field {name!r}", hint)
            yield from self.model._meta.pk_fields if field is self.model._meta.pk else [field]

    def _ordering(self) -> tuple[Any, ...]:
        given = as_tuple(getattr(self.declaration, "order_by", ())) or self.model._meta.ordering
        if "?" in (given or ()):
            raise self.mistake("E005", "has a random order", "Shuffle the list after reading it.")
        # Ties fall to the primary key, so that every process caches the same list.
        return (*(given or ()), *(field.attname for field in self.model._meta.pk_fields))

    def _limit(self) -> int | None:
        given = getattr(self.declaration, "limit", None)
        if given is None:
            return None
        limit = positive_number(given)
        if not limit or limit % 1 or limit > MAX_LIST_ROWS:
            hint = f"Give a whole number from 1 to {MAX_LIST_ROWS}."
            raise self.mistake("E005", f"has limit={given!r}", hint)
        return int(limit)

    def _deferred(self, path: Any) -> str:
        """The path of a column of the model, or of a row in ``select_related``."""
        *relations, name = str(path).split("__")
        model = self.model
        joins = [str(each).split("__") for each in self.select_related]
        if relations and not any(join[: len(relations)] == relations for join in joins):
            hint = "Defer columns of the model, or of the rows in select_related."
            raise self.mistake("E001", f"defers {path!r}, which it doesn't load", hint)
        if relations:
            *_, model = self._models_joined("__".join(relations))
        field = self.column(model, name, "defer")
        full = [*relations, field.name]
        is_key = not relations and any(part.field == field for part in self.key_fields)
        is_join = any(join[: len(full)] == full for join in joins)
        if is_key or is_join or field.primary_key or field in model._meta.pk_fields:
            hint = "It needs its primary key, its key and the foreign keys in select_related."
            raise self.mistake("E001", f"can't defer {path!r}", hint)
        return "__".join(full)

    def _key_is_unique(self) -> bool:
        known = {part.field for part in self.key_fields}
        if self.scoped and not self.tenant_steps:
            return True
        if len(self.tenant_steps) == 1:
            known.add(self.tenant_steps[0])
        concrete = self.model._meta.concrete_model or self.model
        for model in [concrete, *concrete._meta.get_parent_list()]:
            meta = model._meta
            unique: list[Any] = [[field.name] for field in meta.concrete_fields if field.unique]
            unique += [[field.name for field in meta.pk_fields], *meta.unique_together]
            for constraint in meta.constraints:
                if isinstance(constraint, models.UniqueConstraint) and (
                    constraint.condition in (None, self.declaration.condition)
                ):
                    # Unique by Lower("sku") is unique by sku.
                    parts = Q(*constraint.expressions).flatten()
                    named = [part.name for part in parts if isinstance(part, models.F)]  # type: ignore[attr-defined]
                    unique.append([name.split("__")[0] for name in constraint.fields or named])
            if any(names and {*map(meta.get_field, names)} <= known for names in unique):
                return True
        return False

    def _check_query(self) -> None:
        manager, condition = self.declaration.manager, self.declaration.condition
        if manager is not None and manager not in self.model._meta.managers_map:
            hint = suggest(manager, list(self.model._meta.managers_map))
            raise self.mistake("E001", f"names the unknown manager {manager!r}", hint)
        if manager and filters_by_scope(self.model._meta.managers_map[manager]):
            what = "names a manager that filters by the current site or scope, unlike its key"
            raise self.mistake("E001", what, "Leave manager out, and name that field as tenant.")
        try:
            self.shaped(QuerySet(self.model))
        except (FieldError, TypeError, ValueError) as error:
            if manager is None:  # A manager may add the annotations that the query uses.
                hint = "Correct condition, select_related or order_by."
                raise self.mistake("E001", f"has a query that fails ({error})", hint) from None
        parts = Q(condition).flatten() if condition else ()
        if any(isinstance(part, Now | Random) for part in parts):
            self.bound_by_expiry()

    def _follow_manager(self) -> None:
        """Try the manager's queryset, and keep to it if compiled SQL wouldn't do the same."""

        def sample() -> QuerySet[Any]:
            keyed = {f"{part.field.attname}__isnull": False for part in self.key_fields}
            return self.shaped(self.all_rows().filter(**keyed))

        self.needs_queryset = True
        # What a loader asks of its rows can't be tried, so its own vary speaks for it.
        is_translated = follows_language(sample) or (self.loader and "locale" in self.vary)
        if is_translated and "locale" not in self.vary:
            self.vary += ("locale",)
        with trying_a_manager():  # If it raises, so will a read, where somebody will see it.
            self.needs_queryset = bool(is_translated) or does_more_than_build_rows(self.all_rows())
        self.is_computed = self.is_computed or self.needs_queryset

    def bound_by_expiry(self) -> None:
        self.changes_with_time = True
        self.ttl = min(self.ttl, self.max_stale)
        self.negative_ttl = min(self.negative_ttl, self.ttl)

    def models_held(self) -> Iterator[type[Model]]:
        yield self.model
        for path in self.select_related:
            yield from self._models_joined(path)

    def _models_joined(self, path: str) -> Iterator[type[Model]]:
        model = self.model
        for name in str(path).split("__"):
            joinable = {
                field.name: field.related_model
                for field in model._meta.get_fields()
                if (field.many_to_one or field.one_to_one) and field.related_model
            }
            if name not in joinable:
                what = f"has {path!r} in select_related, which isn't a relation to one row"
                raise self.mistake("E001", what, suggest(name, list(joinable)))
            model = joinable[name]
            yield model
