"""System checks. ``docs/checks.md`` lists their ids."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from django.apps import AppConfig
from django.conf import settings
from django.core.checks import CheckMessage, Error, Tags, Warning, register
from django.db import connections, router
from django.utils.module_loading import import_string

from . import middleware
from .backends.databases import DIALECTS
from .conf import config, suggest
from .contracts import registry
from .contracts.contract import DEFAULTABLE
from .exceptions import InvalidContract
from .functions.discovery import declare_fragments
from .models import Outbox

MIDDLEWARE = "django_cachecontract.middleware.CacheContractMiddleware"


def _as_error(mistake: InvalidContract, obj: object = None) -> Error:
    return Error(mistake.message, hint=mistake.hint, obj=obj, id=mistake.check_id)


@register(Tags.models, Tags.caches)
def check_project(app_configs: Sequence[AppConfig] | None, **kwargs: Any) -> list[CheckMessage]:
    try:
        found: list[CheckMessage] = [_as_error(mistake) for mistake in _setting_mistakes()]
    except InvalidContract as mistake:
        return [_as_error(mistake)]  # Contracts can't be judged without the settings.
    declare_fragments()
    for model, wrong in registry.mistakes():
        if app_configs is None or model is None or model._meta.app_config in app_configs:
            found.append(_as_error(wrong, model))
    return [*found, *_database_warnings()]


def _setting_mistakes() -> Iterator[InvalidContract]:
    given = config()
    for name in given.DEFAULTS:
        if name not in DEFAULTABLE:
            message = f"CACHECONTRACT['DEFAULTS'] has an unknown key {name!r}."
            yield InvalidContract("E020", message, suggest(name, DEFAULTABLE))
    if given.CACHE is not None and given.CACHE not in settings.CACHES:
        message = f"CACHECONTRACT['CACHE'] is {given.CACHE!r}, which isn't in CACHES."
        yield InvalidContract("E021", message, suggest(given.CACHE, list(settings.CACHES)))
    resolver = given.TENANT_RESOLVER
    if resolver is not None and not callable(_imported(resolver)):
        message = f"CACHECONTRACT['TENANT_RESOLVER'] is {resolver!r}, which can't be called."
        hint = "Give the dotted path of a function that takes a request and returns its tenant."
        yield InvalidContract("E021", message, hint)
    if not middleware.is_installed():
        message = "The middleware that keeps tenants' pages out of shared caches is missing."
        yield InvalidContract("E022", message, f"Add {MIDDLEWARE!r} to MIDDLEWARE.")


def _imported(path: object) -> object:
    try:
        return import_string(path) if isinstance(path, str) else path
    except ImportError:
        return None


def _database_warnings() -> Iterator[CheckMessage]:
    models = {contract.model for contract in registry.contracts().values() if contract.model}
    for alias in connections:
        if not any(router.allow_migrate_model(alias, model) for model in models):
            continue
        if connections[alias].vendor not in DIALECTS:
            yield Warning(
                f"Contracts can't cache from the database {alias!r}, and will read it every time.",
                hint="PostgreSQL, SQLite and MariaDB are supported.",
                id="cachecontract.W001",
            )
        elif not router.allow_migrate_model(alias, Outbox):
            yield Warning(
                f"The database {alias!r} has cached models but no outbox, so nothing is cached.",
                hint="Let your routers migrate the app 'cachecontract' to every such database.",
                id="cachecontract.W002",
            )
