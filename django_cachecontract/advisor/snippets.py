"""The code that the advice offers for pasting. It leaves ``owner`` and ``max_stale`` undecided."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

from django.conf import settings as project_settings
from django.db.models import Model

from ..conf import config
from ..contracts import registry
from ..contracts.tenancy import path_to_tenant
from .prediction import Predicted

MAX_CONTRACTS, MIN_HITS = 5, 20
_DECISIONS = {
    "owner": "The team that answers for this cache.",
    "max_stale": "The seconds for which a replaced value may be served, if something fails.",
}


def settings(models: Sequence[type[Model]]) -> str:
    # An automatic many-to-many table needs no line of its own if both of its ends are cached.
    named = [model for model in models if not model._meta.auto_created or _lacks(model, models)]
    if not named:
        return ""
    lines = ["CACHECONTRACT = {"]
    if getattr(project_settings, "CACHECONTRACT", None):
        lines.append("    # Keep what you have here already, and add these to it.")
    if registry.tenant_model() is None:
        lines.append('    # "TENANT_MODEL": "app.Model",  # If your site has tenants.')
    if undecided := [name for name in _DECISIONS if name not in config().DEFAULTS]:
        lines.append('    "DEFAULTS": {')
        lines += [f'        "{name}": None,  # {_DECISIONS[name]}' for name in undecided]
        lines.append("    },")
    lines += ['    "QUERIES": {', *(f'        "{m._meta.label}": {{}},' for m in named)]
    return "\n".join([*lines, "    },", "}"])


def _lacks(through: type[Model], models: Sequence[type[Model]]) -> bool:
    ends = [field.related_model for field in through._meta.concrete_fields if field.related_model]
    return any(end not in models and end not in registry.query_contracts() for end in ends)


def contracts(queries: Sequence[Predicted], models: Mapping[str, type[Model]]) -> list[str]:
    """A ``CachedRow`` for each of the hottest lookups."""
    hits: Counter[tuple[str, tuple[str, ...]]] = Counter()
    for query in queries:
        if query.shape.is_lookup:
            hits[query.shape.tables[0].model, tuple(query.shape.unique_by)] += int(query.hits)
    return [
        _contract(models[label], key, count)
        for (label, key), count in hits.most_common(MAX_CONTRACTS)
        if count >= MIN_HITS
    ]


def _contract(model: type[Model], unique_by: Sequence[str], hits: int) -> str:
    tenant_model = registry.tenant_model()
    tenant = tenant_model and path_to_tenant(model, tenant_model)
    # The tenant's own row is often looked up in order to find the tenant.
    tenant = None if tenant == "pk" else tenant
    key = ["pk" if name == model._meta.pk.name else name for name in unique_by if name != tenant]
    name = "by_" + ("_and_".join(key).replace("pk", "id") or "tenant")
    terms = [f'name="{name}"', f"key={key}".replace("'", '"')]
    terms.append(f'tenant="{tenant}"' if tenant else "tenant=SHARED")
    terms += [f"{term}=None" for term in _DECISIONS if term not in config().DEFAULTS]
    return (
        f"from django_cachecontract import {'' if tenant else 'SHARED, '}CachedRow\n"
        f"# In the Meta of {model._meta.label}, for {hits:,} lookups. "
        f"Read it with {model.__name__}.cached.{name}.get({', '.join(key)}).\n"
        f"cache_contracts = [CachedRow({', '.join(terms)})]"
    )
