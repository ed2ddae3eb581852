"""Reads ``CACHECONTRACT["QUERIES"]``: whose ORM queries are cached, and who is left out."""

from __future__ import annotations

from collections.abc import Container, Mapping
from dataclasses import dataclass, field, fields
from functools import cache
from typing import Any

from django.apps import apps
from django.db.models import Model

from ..conf import config, on_reset, suggest
from ..exceptions import InvalidContract
from .declarations import SHARED, CachedQueries
from .keys import concrete
from .sensitivity import access_data, credentials, is_session

_TERMS = [term.name for term in fields(CachedQueries)]


@dataclass
class Policy:
    declarations: dict[type[Model], CachedQueries] = field(default_factory=dict)
    #: The models that only a wildcard matched.
    by_wildcard: set[type[Model]] = field(default_factory=set)
    #: The models that an entry matched and that aren't cached, each with the reason.
    skipped: dict[type[Model], str] = field(default_factory=dict)
    mistakes: list[InvalidContract] = field(default_factory=list)


def read_policy(declared: Container[type[Model]]) -> Policy:
    """``declared`` holds the models that have a ``CachedQueries`` of their own, which wins."""
    policy = Policy()
    entries: dict[object, tuple[str, CachedQueries | None]] = {}
    for key in config().QUERIES:
        try:
            target = _target(key)
            if target in entries:
                message = f"{_where(key)} names the same models as {entries[target][0]!r}."
                raise InvalidContract("E020", message, "Keep one of them.")
            entries[target] = key, _declaration(key)
        except InvalidContract as mistake:
            policy.mistakes.append(mistake)
    if policy.mistakes or not entries:
        return policy  # The mistaken entry may be the one that leaves something out.

    for model in apps.get_models(include_auto_created=True):
        meta = model._meta
        # An automatic many-to-many table follows its two ends, unless it is named.
        targets = [model] if meta.auto_created else [model, meta.app_label, "*"]
        target = next((each for each in targets if each in entries), None)
        if target is None or meta.proxy or model in declared:
            continue
        key, declaration = entries[target]
        if declaration is None:
            policy.skipped[model] = f"{key!r} leaves it out."
        elif target is not model and (reason := reason_to_skip(model, declaration)):
            policy.skipped[model] = reason
        else:
            policy.declarations[model] = declaration
            if target is not model:
                policy.by_wildcard.add(model)
    return policy


def find_model(reference: object) -> type[Model] | None:
    """The model for a class, or for ``"app.Model"`` in any letter case."""
    if isinstance(reference, type) and issubclass(reference, Model):
        return reference
    label = str(reference).strip().lower()
    models = apps.get_models(include_auto_created=True)
    return next((model for model in models if model._meta.label.lower() == label), None)


def model_labels() -> list[str]:
    return [model._meta.label for model in apps.get_models()]


def _where(key: object) -> str:
    return f"CACHECONTRACT['QUERIES'][{key!r}]"


def _target(key: object) -> object:
    """A concrete model, an app's label, or "*"."""
    text = str(key).strip().lower()
    if text == "*":
        return text
    for app in apps.get_app_configs():
        if text in (f"{app.label}.*".lower(), f"{app.name}.*".lower()):
            return app.label
    if model := find_model(key):
        return concrete(model)  # A proxy's queries read the same table.
    known = [*model_labels(), *(f"{app.label}.*" for app in apps.get_app_configs()), "*"]
    message = f"{_where(key)} isn't an installed 'app.Model', an 'app.*' or '*'."
    raise InvalidContract("E020", message, suggest(key, known))


@cache
def _declaration(key: Any) -> CachedQueries | None:
    """The same object each time, so that the contracts made from it are kept."""
    value = config().QUERIES[key]
    if value is None or value is False:
        return None
    if isinstance(value, CachedQueries):
        return value
    if value is not True and not isinstance(value, Mapping):
        hint = "Give a dict of terms, which may be empty, or None to leave the models out."
        raise InvalidContract("E021", f"{_where(key)} is {value!r}.", hint)
    terms = {} if value is True else dict(value)
    for name in terms:
        if name not in _TERMS:
            message = f"{_where(key)} has an unknown term {name!r}."
            raise InvalidContract("E020", message, suggest(name, _TERMS))
    if terms.get("tenant") == "SHARED":  # So that settings needn't import anything.
        terms["tenant"] = SHARED
    return CachedQueries(**terms)


on_reset(_declaration.cache_clear)


def reason_to_skip(model: type[Model], declaration: CachedQueries) -> str | None:
    """Why a wildcard leaves the model out. Only the database knows of views and triggers."""
    if model._meta.app_label == "cachecontract":
        return "It is one of the cache's own tables."
    if is_session(model):
        return "It holds sessions."
    if not model._meta.managed:
        return "It is unmanaged, so something else may write it."
    is_approved = str(declaration.approved_by or "").strip()
    if not is_approved and (found := access_data(model) or credentials(model)):
        return f"It holds {found}, which may decide access. To cache it, set approved_by."
    return None
