"""Runs subscribers inside a test, where nothing commits and no worker runs."""

from __future__ import annotations

from django.db import DEFAULT_DB_ALIAS

from ..events import publishing, registry
from ..events.event import Event
from ..events.feeds import Feeds
from ..freshness.database import open_database
from ..models import Outbox
from ..models.consumers import Subscription
from ..outbox import log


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
        seen = set(memory.seen)
        changes = [(pk, log.decode(pk, payload)) for pk, payload in rows.items() if pk not in seen]
        found = Feeds(subscriber, using).events(changes)
        if events := [event for pk, _ in changes for event in found.get(pk, ())]:
            publishing.call(subscriber, events)
        memory.seen = [*rows]
        with state.untracked():
            memory.save()
        delivered += events
    return delivered
