"""Follows the outbox with a cursor of its own, and purges the edge of what has changed.

A page that was read before a change can reach the edge after that change's purge. So each tag is
purged twice, ``PURGE_AGAIN_AFTER`` apart, and ``budget`` gives a slower page a short life.
"""

from __future__ import annotations

import logging
import random
from dataclasses import dataclass
from datetime import datetime
from time import time

from django.utils import timezone

from ..backends.connection_state import ConnectionState
from ..freshness.database import Database, aliases, open_database
from ..models import Outbox
from ..models.edge import EdgeQueue
from ..outbox import log
from ..planning.dependency_keys import EVERYTHING
from . import tags
from .backends import Backend, PurgeFailed
from .conf import edge

logger = logging.getLogger("django_cachecontract")

#: Past this many batches, one purge of every tagged page takes their place.
MAX_BATCHES = 20
#: Seconds: the longest backoff, and the longest wait that a CDN may ask for.
MAX_BACKOFF, MAX_RETRY_AFTER = 60, 600
#: How long a run that was killed keeps the others out, on top of its time limit.
LEASE_MARGIN = 20
#: With work to do and no run for this long, purging counts as failing.
STALLED_AFTER = 60
MAX_ERROR_LENGTH = 500
_random = random.SystemRandom()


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
    purged, errors, deadline, order = 0, [], time() + time_limit, aliases()
    _random.shuffle(order)  # Or a slow CDN would use up every run on the same databases.
    for alias in order:
        try:
            purged += _run(alias, backend, deadline)
        except Exception as error:  # The other databases still get their turn.
            errors.append(error)
        if time() > deadline:
            break
    if errors:
        raise errors[0]
    return purged


def _run(alias: str, backend: Backend, deadline: float) -> int:
    database, state = open_database(alias)
    if state.is_open:
        return 0
    database.refresh(state)
    if database.identity is None:
        return 0
    rows, lease = EdgeQueue.objects.using(alias), deadline + LEASE_MARGIN
    with state.untracked():
        rows.get_or_create(pk=1)
        if not rows.filter(leased_until__lt=time()).update(leased_until=lease):
            return 0
        queue = rows.get()
    done = {}
    try:
        _follow(queue, database, state, backend, deadline)
        purged = _send(queue, backend, deadline)
        queue.last_run = time()
        done = {field.name: getattr(queue, field.name) for field in EdgeQueue._meta.fields[1:]}
        return purged
    finally:
        # The cursor moves only together with the queue, so a run that dies is simply done again.
        with state.untracked():
            rows.filter(leased_until=lease).update(**done | {"leased_until": 0})


def _follow(
    queue: EdgeQueue,
    database: Database,
    state: ConnectionState,
    backend: Backend,
    deadline: float,
) -> None:
    if queue.identity != database.identity:
        queue.identity, queue.cursor = str(database.identity), None
    catalog = database.catalog
    while catalog.prefix is not None:
        database.tidy(state)
        seen = set(queue.seen) if queue.cursor is not None else set()
        page = log.read(state, catalog.prefix, queue.cursor, seen)
        database.refresh(state)  # Another release may have listed a watch.
        if queue.cursor is None or page.has_gap:
            names, seen = {EVERYTHING}, set()
        else:
            names = tags.names_to_purge(page.changes, catalog.watches)
        queue.cursor = page.cursor
        queue.seen = [*seen.difference(page.settled).union(page.unnumbered)]
        queue.waiting = [*dict.fromkeys([*queue.waiting, *(name.hex() for name in names)])]
        too_many = len(queue.waiting) + len(_due_repeats(queue)) > MAX_BATCHES * backend.batch_size
        if too_many or EVERYTHING.hex() in queue.waiting:
            queue.waiting, queue.repeats = [EVERYTHING.hex()], {}
        if page.complete or time() > deadline:
            return


def _due_repeats(queue: EdgeQueue) -> list[str]:
    now = time()
    return [name for name, due in queue.repeats.items() if due <= now]


def _send(queue: EdgeQueue, backend: Backend, deadline: float) -> int:
    if time() < queue.retry_at:
        return 0
    due, purged = [*dict.fromkeys([*queue.waiting, *_due_repeats(queue)])], 0
    while batch := due[purged : purged + backend.batch_size]:
        try:
            backend.purge([tags.tag(tags.located(bytes.fromhex(n), queue.identity)) for n in batch])
        except Exception as error:
            _back_off(queue, error)
            break
        for name in batch:
            queue.repeats.pop(name, None)
        first_time, queue.waiting = queue.waiting[: len(batch)], queue.waiting[len(batch) :]
        queue.repeats |= dict.fromkeys(first_time, time() + edge().purge_again_after)
        queue.failures, queue.last_error, queue.last_success = 0, "", timezone.now()
        purged += len(batch)
        if time() > deadline:
            break
    return purged


def _back_off(queue: EdgeQueue, error: Exception) -> None:
    known = isinstance(error, PurgeFailed)
    message = str(error) if known else f"{type(error).__name__}: {error}"
    queue.last_error = message[:MAX_ERROR_LENGTH].replace("\0", "")
    wait = min(2 ** min(queue.failures, 10), MAX_BACKOFF) * _random.uniform(0.75, 1)
    queue.retry_at = time() + max(wait, min(getattr(error, "retry_after", 0), MAX_RETRY_AFTER))
    queue.failures += 1
    logger.warning("Purging the edge failed: %s", queue.last_error, exc_info=not known)


def status() -> Status | None:
    """None when no backend is set."""
    if edge().backend is None:
        return None
    errors, successes, backlog = [], [], 0
    for alias in aliases():
        database, state = open_database(alias)
        database.refresh(state)
        if database.identity is None:
            continue
        with state.untracked():
            queue = EdgeQueue.objects.using(alias).first() or EdgeQueue()
            after_cursor = Outbox.objects.using(alias).filter(batch__gt=queue.cursor or 0).count()
        behind = len(queue.waiting) + max(0, after_cursor - len(queue.seen))
        backlog += behind
        if queue.failures:
            errors.append(queue.last_error)
        elif behind and time() - queue.last_run > STALLED_AFTER:
            errors.append("The task django_cachecontract.tasks.purge_edge isn't running.")
        if queue.last_success:
            successes.append(queue.last_success)
    return Status(
        failing=bool(errors),
        last_error=errors[0] if errors else "",
        last_success=max(successes, default=None),
        backlog=backlog,
    )
