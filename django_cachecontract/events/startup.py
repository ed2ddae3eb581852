"""Finds the subscribers, has their tables watched, and checks their declarations."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from django.core import checks
from django.utils.module_loading import autodiscover_modules

from ..compat.connections import Connection
from ..exceptions import InvalidContract
from ..freshness.planned import add_watch_source
from ..planning.watches import Watch
from . import registry
from .feeds import Feeds


def ready() -> None:
    autodiscover_modules("subscribers")
    add_watch_source(_watches)
    add_watch_source(_watches_for_triggers, outside_writers=True)
    checks.register(check_subscribers, checks.Tags.models)


def _watches(connection: Connection, *, for_triggers: bool = False) -> Iterator[Watch]:
    try:
        for subscriber in registry.subscribers().values():
            if subscriber.outside_writers or not for_triggers:
                yield from Feeds(subscriber, connection.alias).watches
    except InvalidContract:
        return  # The settings are mistaken. A check says so, and no write should.


def _watches_for_triggers(connection: Connection) -> Iterator[Watch]:
    return _watches(connection, for_triggers=True)


def check_subscribers(**kwargs: Any) -> list[checks.CheckMessage]:
    return [
        checks.Error(mistake.message, hint=mistake.hint, id=mistake.check_id)
        for mistake in registry.mistakes()
        if mistake.check_id not in ("cachecontract.E020", "cachecontract.E021")  # The settings'.
    ]
