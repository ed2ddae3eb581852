"""Recognises, by their names, the models that decide access or hold credentials."""

import re

from django.conf import settings
from django.db.models import Model

_DECIDES_ACCESS = re.compile(r"passw(or)?d|permission|^is_superuser$|^is_staff$", re.IGNORECASE)
_CREDENTIAL = re.compile(r"token|secret(?!ar)|credential|(api|private)_?key", re.IGNORECASE)


def access_data(model: type[Model]) -> str | None:
    """What in the model decides access, if anything does. Caching it needs ``approved_by``."""
    meta = (model._meta.concrete_model or model)._meta
    if meta.app_label == "auth":
        return f"{meta.label} rows"
    for field in meta.concrete_fields:
        if field.related_model and field.related_model._meta.label == "auth.Group":
            return f"{meta.label}.{field.name}"
    return _named_like(_DECIDES_ACCESS, model)


def credentials(model: type[Model]) -> str | None:
    """What in the model looks like a user or a credential. Wildcards leave such a model out."""
    if model._meta.label_lower == settings.AUTH_USER_MODEL.lower():
        return f"{model._meta.label} rows"
    return _named_like(_CREDENTIAL, model)


def is_session(model: type[Model]) -> bool:
    return any(base.__module__.startswith("django.contrib.sessions.") for base in model.__mro__)


def _named_like(pattern: re.Pattern[str], model: type[Model]) -> str | None:
    meta = (model._meta.concrete_model or model)._meta
    if pattern.search(meta.object_name or ""):
        return f"{meta.label} rows"
    for field in meta.concrete_fields:
        if pattern.search(field.name) or pattern.search(field.db_column or ""):
            return f"{meta.label}.{field.name}"
    return None
