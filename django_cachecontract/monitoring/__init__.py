"""Statistics, health and alerts.

Counts flow from ``tallies`` through ``statistics`` (a sample per flush) to ``history``
(buckets). ``health`` judges those and what ``probes`` find, by the rules in ``alerts``.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from django.core.exceptions import ImproperlyConfigured

from ..conf import config, on_reset
from ..exceptions import InvalidContract
from ..reads import events

_tracers: list[Callable[[Any], None]] = []


def ready() -> None:
    from . import schedule

    schedule.connect()
    _follow_tracing_setting()


@on_reset
def _follow_tracing_setting() -> None:
    while _tracers:
        events.listeners.remove(_tracers.pop())
    with suppress(InvalidContract):  # The system checks report a mistake in the settings.
        if config().TRACING:
            try:
                from .tracing import record
            except ModuleNotFoundError as error:
                raise ImproperlyConfigured(
                    "CACHECONTRACT['TRACING'] needs django-cachecontract[opentelemetry]."
                ) from error
            _tracers.append(record)
            events.listeners.append(record)
