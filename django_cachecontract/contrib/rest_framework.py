"""Serves a Django REST framework view's ``get_object()`` from a contract."""

from __future__ import annotations

from inspect import isfunction
from typing import TYPE_CHECKING, Any

from django.core.exceptions import ImproperlyConfigured
from django.db.models import QuerySet
from django.shortcuts import get_object_or_404
from rest_framework.permissions import SAFE_METHODS

from ..compat.filters import filters_of, gives_plain_rows, has_djangos_query
from ..context import active_tenant, bypass
from ..contracts.model_contract import ModelContract
from ..planning.plans import rows_of
from ..shortcuts import get_or_404

if TYPE_CHECKING:
    from ..reads.reader import Reader


class CachedObjectMixin:
    """Put it before the generic view, and set ``cached_object`` to a ``CachedRow``.

    An object must be in both the contract and the view's own queryset.
    """

    cached_object: Reader[Any]

    def get_object(self: Any) -> Any:
        contract = _contract_of(self)
        key = self.kwargs[self.lookup_url_kwarg or self.lookup_field]
        rows = self.filter_queryset(self.get_queryset()).all()
        if self.request.method in SAFE_METHODS and _covers(contract, rows):
            found = get_or_404(self.cached_object, key)
        else:
            # The view's queryset needn't know about tenants, so the contract still has its say.
            with bypass():
                allowed = get_or_404(self.cached_object, key)
            found = get_object_or_404(rows, pk=allowed.pk)
        self.check_object_permissions(self.request, found)
        return found


def _contract_of(view: Any) -> ModelContract:
    contract = getattr(getattr(view, "cached_object", None), "contract", None)
    if isinstance(contract, ModelContract) and contract.is_row and len(contract.key_fields) == 1:
        field = contract.key_fields[0].field
        if view.lookup_field in (field.name, field.attname, field.primary_key and "pk"):
            return contract
    raise ImproperlyConfigured(
        f"{type(view).__name__}.cached_object must be a CachedRow that is keyed by the view's "
        f"lookup_field, {view.lookup_field!r}."
    )


def _covers(contract: ModelContract, rows: QuerySet[Any]) -> bool:
    """Whether the queryset would give each row that the contract does, and in the same form."""
    if rows.model is not contract.model or not gives_plain_rows(rows) or _may_filter_later(rows):
        return False
    if not (needed := filters_of(rows)):
        return True
    held = filters_of(contract.shaped(rows_of(contract, contract.scoped and active_tenant())))
    return all(condition in held for condition in needed)


def _may_filter_later(rows: QuerySet[Any]) -> bool:
    """Soft-delete and tenancy packages add their filter only when the query runs."""
    own_classes = [kind for kind in type(rows).__mro__ if kind not in QuerySet.__mro__]
    replaced = [getattr(QuerySet, name, None) for kind in own_classes for name in vars(kind)]
    return not has_djangos_query(rows) or any(
        isfunction(method) and not getattr(method, "alters_data", False) for method in replaced
    )
