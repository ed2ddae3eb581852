"""Runs subscribers inside a test, where nothing commits and no worker runs."""

from __future__ import annotations

from django.apps import AppConfig
from django.db import DEFAULT_DB_ALIAS
from django.db.models.signals import post_migrate
from django.dispatch import receiver

from ..events import publishing, registry
from ..events.event import Event
from ..events.feeds import Feeds
from ..freshness.database import open_database
from ..models import Outbox
from ..models.consumers import Subscription
from ..outbox import log

#: The outbox rows that were there before any test began.
_left_by_migrate: set[int] = set()


@receiver(post_migrate)
def _note_what_migrate_left(sender: AppConfig, using: str, **kwargs: object) -> None:
    if sender.label == Outbox._meta.app_label:
        database, state = open_database(using)
        if database.catalog.prefix is not None:
            with state.untracked():
                _left_by_migrate.update(Outbox.objects.using(using).values_list("pk", flat=True))


def deliver_events(name: str | None = None, *, using: str = DEFAULT_DB_ALIAS) -> list[Event]:
    """Call each subscriber, or one, with what has changed since the last call. Returns the events.

    What a subscriber raises is raised here.
    """
    if name is None and (mistake := next(registry.mistakes(), None)):
        raise mistake
    _, state = open_database(using)
    delivered = []
    for subscriber in registry.chosen(name):
        # The memory of what was delivered is a row, so that it rolls back with the test.
        with state.untracked():
            memory, _ = Subscription.objects.using(using).get_or_create(
                pk=f"test {subscriber.name}"
            )
            rows = dict(
                Outbox.objects.using(using).order_by("created").values_list("pk", "payload")
            )
        seen = _left_by_migrate.union(memory.seen)
        changes = [(pk, log.decode(pk, payload)) for pk, payload in rows.items() if pk not in seen]
        found = Feeds(subscriber, using).events(changes)
        if events := [event for pk, _ in changes for event in found.get(pk, ())]:
            publishing.call(subscriber, events)
        memory.seen = [*rows]
        with state.untracked():
            memory.save()
        delivered += events
    return delivered
