"""The terms under which a model's ordinary ORM queries are cached."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from django.db.models import Model

from ..conf import config
from ..exceptions import InvalidKey
from .declarations import SHARED, Declaration
from .sensitivity import is_session
from .table_contract import TableContract
from .tenancy import path_to_tenant


class QueriesContract(TableContract):
    # Nobody rewrote these queries, so nobody has judged that they may be stale or must vary.
    ignored_defaults = frozenset(
        {"stale_if_error", "stale_while_revalidate", "check_every", "vary", "refresh_ahead"}
    )

    def __init__(
        self, model: type[Model], declaration: Declaration, tenant_model: type[Model] | None = None
    ) -> None:
        #: Whether the tenant was found from the foreign keys, since none was named.
        self.tenant_is_inferred = declaration.tenant is None
        if self.tenant_is_inferred:
            declaration = replace(declaration, tenant=_inferred_tenant(model, tenant_model))
        super().__init__(model, declaration)
        if model._meta.app_label == "cachecontract":
            raise self.mistake("E001", "would cache the cache's own tables", "Remove it.")
        if is_session(model):
            self.treat_as_sensitive("holds sessions")
        self.guard_access_data()

    def identify(self, key: tuple[Any, ...]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        raise InvalidKey(f"{self.label} is keyed by each query, so it takes no key.")


def default_tenant(model: type[Model]) -> str | None:
    """The tenant in ``DEFAULTS``, if it starts with a field that this model has."""
    named = config().DEFAULTS.get("tenant")
    fields = {name for field in model._meta.concrete_fields for name in (field.name, field.attname)}
    return named if isinstance(named, str) and named.partition("__")[0] in fields else None


def _inferred_tenant(model: type[Model], tenant_model: type[Model] | None) -> Any:
    path = tenant_model and path_to_tenant(model, tenant_model)
    return path or default_tenant(model) or SHARED
