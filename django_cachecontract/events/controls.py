"""What operators can see of subscribers, and do to them."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from django.db.models import F

from ..backends.connection_state import ConnectionState
from ..freshness import consumer
from ..models.consumers import Subscription
from . import registry
from .feeds import Feeds
from .registry import Subscriber


@dataclass(frozen=True, kw_only=True)
class SubscriberStatus:
    """One subscriber in one database."""

    name: str
    owner: str
    database: str
    models: tuple[str, ...]
    paused: bool
    #: Changes to any table that it hasn't looked at, and the age of the oldest in seconds.
    backlog: int
    lag: float
    #: Runs in a row that failed.
    failures: int
    last_error: str
    last_success: datetime | None
    #: Changes have waited, and nothing has run it for a while.
    stalled: bool


def status() -> list[SubscriberStatus]:
    found = []
    for subscriber in registry.subscribers().values():
        for state in _databases_of(subscriber):
            alias = state.connection.alias
            with state.untracked():
                stored = Subscription.objects.using(alias).filter(pk=subscriber.name).first()
            progress = stored or Subscription()
            backlog, lag = consumer.backlog_of(progress, state)
            is_waiting = lag > consumer.STALLED_AFTER and not progress.paused
            found.append(
                SubscriberStatus(
                    name=subscriber.name,
                    owner=subscriber.owner,
                    database=alias,
                    models=tuple(model._meta.label for model in subscriber.models),
                    paused=progress.paused,
                    backlog=backlog,
                    lag=lag,
                    failures=progress.failures,
                    last_error=progress.last_error,
                    last_success=progress.last_success,
                    stalled=is_waiting and consumer.is_stalled(progress),
                )
            )
    return found


def pause(name: str) -> None:
    """Start no more runs. One that is under way goes on to its time limit."""
    _update(name, paused=True)


def resume(name: str) -> None:
    """Go on from the cursor, without waiting for the end of a backoff."""
    _update(name, paused=False, retry_at=0)


def resend(name: str) -> None:
    """Have the next run send an "any row" event for each model."""
    _update(name, resends_asked=F("resends_asked") + 1, retry_at=0)


def _update(name: str, **values: Any) -> None:
    subscriber = registry.find(name)
    for state in _databases_of(subscriber):
        rows = Subscription.objects.using(state.connection.alias)
        with state.untracked():
            rows.get_or_create(pk=subscriber.name)
            rows.filter(pk=subscriber.name).update(**values)


def _databases_of(subscriber: Subscriber) -> list[ConnectionState]:
    return [state for each, state in consumer.outboxes() if Feeds(subscriber, each.alias).models]
