"""Checks of what surrounds the code: triggers, the beat schedule and Redis's settings."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from celery import current_app
from django import db
from django.apps import apps
from django.conf import settings
from django.core.checks import CheckMessage, Error, Tags, Warning, register
from django.utils.module_loading import import_string

from ..backends.redis.aliases import UndeclaredCluster, urls_of
from ..backends.redis.breaker import RedisUnavailable
from ..backends.redis.client import redis_client
from ..compat.interrupts import is_interruption
from ..conf import config
from ..contracts import registry
from ..counters.contract import counters
from ..events.registry import subscribers
from ..exceptions import InvalidContract
from ..freshness.database import aliases, open_database
from . import refreshing, sampling, triggers
from .triggers.targets import declared

_TASKS = "django_cachecontract.tasks"


def _has_valid_settings() -> bool:
    """If not, another check says why."""
    try:
        return config().CACHE in (None, *settings.CACHES)
    except InvalidContract:
        return False


@register(Tags.caches)
def check_refresh_ahead(**kwargs: Any) -> list[CheckMessage]:
    return [
        Warning(
            f"{label} has refresh_ahead, but its key alone isn't enough to reload it.",
            hint="It works for contracts on a model that don't vary. Remove it from this one.",
            id="cachecontract.W034",
        )
        for label, contract in (registry.contracts() if _has_valid_settings() else {}).items()
        if contract.declaration.refresh_ahead and not sampling.can_reload(contract)
    ]


@register(Tags.database)
def check_triggers(databases: Sequence[str] | None = None, **kwargs: Any) -> list[CheckMessage]:
    """Only a warning, because ``migrate`` runs this before it installs them."""
    problems = _trigger_problems([alias for alias in aliases() if alias in (databases or ())])
    return [Warning(what, hint=hint, id="cachecontract.W030") for what, hint in problems]


@register(Tags.caches, deploy=True)
def check_deployed_triggers(**kwargs: Any) -> list[CheckMessage]:
    problems = _trigger_problems(aliases())
    return [Error(what, hint=hint, id="cachecontract.E030") for what, hint in problems]


def _trigger_problems(chosen: list[str]) -> Iterator[tuple[str, str]]:
    for alias in chosen if _has_valid_settings() and declared() else ():
        try:
            problems = triggers.survey(*open_database(alias)).problems()
        except db.Error as error:
            problems = [(f"Triggers can't be checked ({error})", "Run this where it is reachable.")]
        yield from ((f"{what}, in the database {alias!r}.", hint) for what, hint in problems)


@register(Tags.caches, deploy=True)
def check_beat_schedule(**kwargs: Any) -> list[CheckMessage]:
    if not _has_valid_settings():
        return []
    needed = {}
    if redis_client():
        needed["drain_outbox"] = "readers will deliver what writers leave, during requests"
        if refreshing.contracts():
            needed["refresh_ahead"] = "no entry is refreshed ahead"
    if counters():
        needed["drain_outbox"] = "counters' columns fall behind"
    if subscribers():
        needed["publish_events"] = "no subscriber is called"
    if config().EDGE.get("BACKEND"):
        needed["purge_edge"] = "the CDN is never purged"
    scheduled = _scheduled_tasks() if needed else set()
    return [
        Warning(
            f"Celery beat has no entry for {_TASKS}.{task}, so {consequence}.",
            hint="Add it to the beat schedule. If something else runs it, silence this check.",
            id="cachecontract.W031",
        )
        for task, consequence in needed.items()
        if f"{_TASKS}.{task}" not in scheduled
    ]


def _scheduled_tasks() -> set[str]:
    current_app.finalize()  # Entries may be added by a receiver of on_after_finalize.
    found = {entry.get("task") for entry in current_app.conf.beat_schedule.values()}
    if apps.is_installed("django_celery_beat"):
        stored = import_string("django_celery_beat.models.PeriodicTask").objects.filter(
            enabled=True
        )
        with suppress(db.Error):
            found.update(stored.values_list("task", flat=True))
    return found


@register(Tags.caches, deploy=True)
def check_cluster(**kwargs: Any) -> list[CheckMessage]:
    if not (redis := _has_valid_settings() and redis_client()):
        return []
    try:
        redis.check_health()
    except UndeclaredCluster as error:
        what = "Redis is a cluster, and can't be used as one server, so nothing is stored there."
        return [Error(what, hint=error.hint, id="cachecontract.E035")]
    except Exception as error:  # The next check reports a Redis that is out of reach.
        if is_interruption(error):
            raise
    return []


@register(Tags.caches, deploy=True)
def check_eviction_policy(**kwargs: Any) -> list[CheckMessage]:
    if not (redis := _has_valid_settings() and redis_client()):
        return []
    try:
        # From INFO, because hosted services refuse CONFIG.
        servers = redis.breaker.call(lambda: [each.info("memory") for each in redis.primaries()])
        reason = "" if all("maxmemory_policy" in info for info in servers) else "INFO leaves it out"
    except RedisUnavailable as error:
        reason = str(error)
    if reason:
        what = f"Redis's eviction policy can't be read ({reason})."
        hint = "Run this where Redis is reachable, as a user who may run INFO."
        return [Warning(what, hint=hint, id="cachecontract.W033")]
    hint = "Set maxmemory, and maxmemory-policy to volatile-lru. Losing a cache entry is safe."
    problems = {problem for server in servers if (problem := _eviction_problem(server))}
    return [Warning(problem, hint=hint, id="cachecontract.W032") for problem in sorted(problems)]


def _eviction_problem(info: dict[str, Any]) -> str | None:
    policy = str(info.get("maxmemory_policy"))
    if not info.get("maxmemory"):
        return "Redis has no maxmemory, so it grows until the system kills it."
    if policy == "noeviction":
        return "Redis's policy is noeviction, so once it is full it refuses entries and deliveries."
    if policy.startswith("allkeys") and _is_broker_too():
        return f"Redis's policy is {policy} and it is Celery's broker too, so it may evict tasks."
    if policy.startswith("allkeys") and any(each.max_loss for each in counters().values()):
        return f"Redis's policy is {policy}, so it may evict adds to a counter that has max_loss."
    return None


def _is_broker_too() -> bool:
    def servers(urls: Any) -> set[str]:
        listed = re.split("[,;]", urls) if isinstance(urls, str) else urls or ()
        found = (urlsplit(url.strip()).netloc.rpartition("@")[2].lower() for url in listed)
        return {each.removesuffix(":6379").replace("localhost", "127.0.0.1") for each in found}

    location = urls_of(str(config().CACHE))
    return bool(servers(location) & servers(current_app.conf.broker_url) - {""})
