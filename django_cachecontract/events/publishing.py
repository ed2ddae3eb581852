"""Calls each subscriber with what has changed since its cursor."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from functools import partial
from inspect import isawaitable
from time import time
from typing import Any

from asgiref.sync import async_to_sync

from ..backends.connection_state import ConnectionState
from ..context import bypass, detached
from ..freshness import consumer
from ..freshness.database import Database
from ..models.consumers import Subscription
from ..planning.dependency_keys import digest_of
from . import registry
from .event import Event
from .feeds import Feeds
from .registry import Subscriber

logger = logging.getLogger("django_cachecontract")

#: A call gets more only where one statement changed more tenants' rows than this.
BATCH_EVENTS = 1_000
#: Seconds after which a subscriber is given no more batches, until the next run.
TURN = 2.0


def publish(time_limit: float = TURN, name: str | None = None) -> int:
    """Run each subscriber, or one, for ``time_limit`` seconds at most. Returns how many events.

    A subscriber's failure is recorded, not raised.
    """

    def run(subscriber: Subscriber) -> int:
        return consumer.on_each_outbox(partial(_run, subscriber, time_limit))

    delivered = consumer.take_turns(registry.chosen(name), run)
    if name is None and (mistake := next(registry.mistakes(), None)):
        raise mistake  # Workers run no checks.
    return delivered


def catch_up(name: str | None = None) -> int:
    """Take turns until one ends early, which means that nobody had more to deliver."""
    delivered = 0
    while True:
        began = time()
        this_turn = publish(TURN, name)
        delivered += this_turn
        if not this_turn or time() - began < TURN:
            return delivered


def _run(subscriber: Subscriber, limit: float, database: Database, state: ConnectionState) -> int:
    feeds, deadline = Feeds(subscriber, database.alias), time() + limit
    if not feeds.models:
        return 0
    if database.has_chores:
        database.do_chores(state)
    lease = deadline + subscriber.timeout
    with consumer.leased(Subscription, subscriber.name, database, state, lease) as run:
        if run is None or run.progress.paused or time() < run.progress.retry_at:
            return 0
        if not database.is_watching(feeds.watches):
            run.progress.cursor = None  # Some writers may not report on these tables yet.
            return 0
        if run.took_over:
            run.failed(f"A run was killed, or a call took over {subscriber.timeout:g} seconds.")
            run.save()
        delivered = 0
        try:
            for batch in _batches(run, feeds, deadline):
                call(subscriber, batch)
                delivered += len(batch)
        except Exception as error:
            run.failed(f"{type(error).__name__}: {error}")
            logger.warning("The subscriber %r failed.", subscriber.name, exc_info=True)
        else:
            run.succeeded()
        return delivered


def _batches(
    run: consumer.Run[Subscription], feeds: Feeds, deadline: float
) -> Iterator[list[Event]]:
    """Asking for the next batch says that the last one was handled."""
    progress = run.progress
    if progress.resends_done != progress.resends_asked:
        progress.resends_done, progress.cursor = progress.resends_asked, None
    # With other models or watches, the cursor may have passed changes that now matter.
    terms = [*(model._meta.label for model in feeds.models), *(each.id for each in feeds.watches)]
    for page in run.pages(deadline, digest_of(run.database.identity, *sorted(terms)).hex()):
        if page.has_gap:
            progress.cursor = None  # If the call fails, the next run starts with a gap too.
            yield feeds.any_row()
            continue
        batch: list[Event] = []
        handled: list[int] = []
        found = feeds.events(zip(page.outbox_ids, page.changes, strict=True))
        for outbox_id, events in found.items():
            if batch and len(batch) + len(events) > BATCH_EVENTS:
                yield batch
                progress.seen += handled
                if time() > deadline:
                    return
                batch, handled = [], []
            batch += events
            handled.append(outbox_id)
        if batch:
            yield batch


def call(subscriber: Subscriber, events: list[Event]) -> None:
    # The cache may not have heard of these changes yet, and the subscriber won't be told again.
    with detached(None), bypass():
        result = subscriber.function([*events])
        if isawaitable(result):
            async_to_sync(_awaited)(result)


async def _awaited(result: Any) -> None:
    await result
