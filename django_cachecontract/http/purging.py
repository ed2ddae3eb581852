"""Purges the edge of what has changed, as a consumer of the outbox.

A page that was read before a change can reach the edge after that change's purge. So each tag is
purged twice, ``PURGE_AGAIN_AFTER`` apart, and ``budget`` gives a slower page a short life.
"""

from __future__ import annotations

import logging
from dataclasses import dataclass
from datetime import datetime
from time import time

from ..backends.connection_state import ConnectionState
from ..freshness import consumer
from ..freshness.database import Database
from ..models.edge import EdgeQueue
from ..planning.dependency_keys import EVERYTHING
from . import rotation, tags
from .backends import Backend, PurgeFailed
from .conf import edge

logger = logging.getLogger("django_cachecontract")

#: Past this many batches, one purge of every tagged page takes their place.
MAX_BATCHES = 20
#: Seconds: the longest wait that a CDN may ask for.
MAX_RETRY_AFTER = 600
#: How long a run that was killed keeps the others out, on top of its time limit.
LEASE_MARGIN = 20


@dataclass(frozen=True, kw_only=True)
class Status:
    failing: bool
    #: Why, while it is failing.
    last_error: str
    last_success: datetime | None
    #: Tags that wait for their purge, and changes that haven't been looked at.
    backlog: int


def run(time_limit: float = 10) -> int:
    """Purge what is due, and return how many tags. A CDN's failure is recorded, not raised."""
    backend = edge().backend
    if backend is None:
        return 0
    deadline = time() + time_limit

    def purge(database: Database, state: ConnectionState) -> int:
        if time() > deadline:
            return 0
        # The cursor is stored only together with the queue that it filled.
        with consumer.leased(EdgeQueue, 1, database, state, deadline + LEASE_MARGIN) as run:
            if run is None:
                return 0
            _fill_queue(run, backend, deadline)
            return _send(run, backend, deadline)

    return consumer.on_each_outbox(purge)


def _fill_queue(run: consumer.Run[EdgeQueue], backend: Backend, deadline: float) -> None:
    queue, database = run.progress, run.database
    queue.catch_alls = queue.catch_alls or {}
    if rotation.note_key(queue.catch_alls):
        queue.waiting, queue.repeats = [EVERYTHING.hex()], {}
    for page in run.pages(deadline, str(database.identity)):
        if page.has_gap:
            keys = {EVERYTHING}
        else:
            keys = tags.names_to_purge(page.changes, database.catalog.watches)
        queue.waiting = [*dict.fromkeys([*queue.waiting, *(key.hex() for key in keys)])]
        too_many = len(queue.waiting) + len(_due_repeats(queue)) > MAX_BATCHES * backend.batch_size
        if too_many or EVERYTHING.hex() in queue.waiting:
            queue.waiting, queue.repeats = [EVERYTHING.hex()], {}


def _due_repeats(queue: EdgeQueue) -> list[str]:
    now = time()
    return [key for key, due in queue.repeats.items() if due <= now]


def _send(run: consumer.Run[EdgeQueue], backend: Backend, deadline: float) -> int:
    queue = run.progress
    if time() < queue.retry_at:
        return 0
    due, purged = [*dict.fromkeys([*queue.waiting, *_due_repeats(queue)])], 0
    while batch := due[purged : purged + backend.batch_size]:
        tagged = [tags.tag(tags.located(bytes.fromhex(key), queue.identity)) for key in batch]
        try:
            rotation.purge(backend, tagged, queue.catch_alls or {})
        except Exception as error:
            known = isinstance(error, PurgeFailed)
            message = str(error) if known else f"{type(error).__name__}: {error}"
            run.failed(message, min(getattr(error, "retry_after", 0), MAX_RETRY_AFTER))
            logger.warning("Purging the edge failed: %s", queue.last_error, exc_info=not known)
            break
        for key in batch:
            queue.repeats.pop(key, None)
        first_time, queue.waiting = queue.waiting[: len(batch)], queue.waiting[len(batch) :]
        queue.repeats |= dict.fromkeys(first_time, time() + edge().purge_again_after)
        run.succeeded()
        purged += len(batch)
        if time() > deadline:
            break
    return purged


def status() -> Status | None:
    """None when no backend is set."""
    if edge().backend is None:
        return None
    errors, successes, backlog = [], [], 0
    for database, state in consumer.outboxes():
        with state.untracked():
            queue = EdgeQueue.objects.using(database.alias).first() or EdgeQueue()
        behind = len(queue.waiting) + consumer.backlog_of(queue, state).changes
        backlog += behind
        if queue.failures:
            errors.append(queue.last_error)
        elif behind and consumer.is_stalled(queue):
            errors.append("The task django_cachecontract.tasks.purge_edge isn't running.")
        if queue.last_success:
            successes.append(queue.last_success)
    return Status(
        failing=bool(errors),
        last_error=errors[0] if errors else "",
        last_success=max(successes, default=None),
        backlog=backlog,
    )
