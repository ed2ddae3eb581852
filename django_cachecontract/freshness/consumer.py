"""Follows the outbox with a cursor that is stored in the database, for purges and for events.

A run takes a lease on the consumer's row, reads pages after the cursor, and stores the row again
only if it still holds the lease. The cursor passes a page only once that page has been handled, so
a run that dies is done again, and every change is handled at least once. Where changes may have
been lost (a first run, a pruned outbox, another or a restored database), the page has a gap.
"""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from time import time
from typing import Generic, NamedTuple, TypeVar

from django.db.models import Count, Min, QuerySet
from django.db.models.functions import Now
from django.utils import timezone

from ..backends.connection_state import ConnectionState
from ..conf import on_reset
from ..models import Outbox
from ..models.consumers import Progress
from ..outbox import log
from .database import Database, aliases, open_database

#: Seconds.
MAX_BACKOFF = 60
#: With work to do and no run for this many seconds, a consumer counts as stopped.
STALLED_AFTER = 60
MAX_ERROR_LENGTH = 500
_random = random.SystemRandom()
#: The cursor that this process last stored for each consumer.
_reached: dict[tuple[str, object, str], int] = {}
on_reset(_reached.clear)

Row = TypeVar("Row", bound=Progress)
Item = TypeVar("Item")


def take_turns(items: Sequence[Item], act: Callable[[Item], int]) -> int:
    """Add up ``act`` over the items. One that fails doesn't cost the others their turn."""
    total, errors = 0, []
    # In a fixed order, a slow item would use up every run before the same others.
    for item in _random.sample(items, len(items)):
        try:
            total += act(item)
        except Exception as error:
            errors.append(error)
    if errors:
        raise errors[0]
    return total


def on_each_outbox(act: Callable[[Database, ConnectionState], int]) -> int:
    """Add up ``act`` over the databases that have an outbox and no open transaction."""

    def on_one(alias: str) -> int:
        database, state = open_database(alias)
        if state.is_open:
            return 0
        database.refresh(state)
        return 0 if database.identity is None else act(database, state)

    return take_turns(aliases(), on_one)


def outboxes() -> Iterator[tuple[Database, ConnectionState]]:
    """Each database that has an outbox, by the first of its aliases."""
    seen: set[str | None] = {None}
    for alias in aliases():
        database, state = open_database(alias)
        database.refresh(state)
        if database.identity not in seen:
            seen.add(database.identity)
            yield database, state


class Run(Generic[Row]):
    """One consumer's turn at one database."""

    def __init__(
        self, database: Database, state: ConnectionState, progress: Row, leased: QuerySet[Row]
    ) -> None:
        self.database, self.state, self.progress = database, state, progress
        #: Whether the run before this one died, or outlasted its lease.
        self.took_over = progress.leased_until > 0
        self._leased = leased

    def pages(self, deadline: float, identity: str) -> Iterator[log.Page]:
        """The pages after the cursor. Asking for the next one says that the last was handled."""
        progress, database, state = self.progress, self.database, self.state
        if progress.identity != identity:
            progress.identity, progress.cursor = identity, None
        # Cursors only rise. A restore takes the stored one back, together with the outbox.
        consumer = (progress._meta.label, progress.pk, identity)
        if (progress.cursor or 0) < _reached.get(consumer, 0):
            progress.cursor = None
        while (prefix := database.catalog.prefix) is not None:
            database.tidy(state)
            is_first = progress.cursor is None
            seen = set() if is_first else {*progress.seen}
            page = log.read(state, prefix, progress.cursor, seen)
            page.too_old |= is_first
            # Another process may have noticed a restore, and left this trace.
            page.rewound |= any(change.verb == "RESTORED" for change in page.changes)
            database.refresh(state)  # Another release may have listed a watch.
            yield page
            seen = set() if page.has_gap else seen.difference(page.settled)
            progress.cursor, progress.seen = page.cursor, [*seen.union(page.unnumbered)]
            if page.complete or time() > deadline:
                return

    def succeeded(self) -> None:
        progress = self.progress
        progress.failures, progress.last_error, progress.last_success = 0, "", timezone.now()

    def failed(self, message: str, wait_at_least: float = 0) -> None:
        progress = self.progress
        storable = message[:MAX_ERROR_LENGTH].replace("\0", "").encode(errors="replace").decode()
        wait = min(2 ** min(progress.failures, 10), MAX_BACKOFF) * _random.uniform(0.75, 1)
        progress.last_error, progress.retry_at = storable, time() + max(wait, wait_at_least)
        progress.failures += 1

    def save(self, **also: object) -> bool:
        """Store the progress. False if another run has taken the lease, and nothing was stored."""
        self.progress.last_run = time()
        values = {
            field.name: getattr(self.progress, field.name)
            for field in self.progress._meta.fields
            if not field.primary_key and field.name not in self.progress.NOT_THE_RUNS
        }
        with self.state.untracked():
            stored = bool(self._leased.update(**values, **also))
        if stored:
            progress = self.progress
            _reached[progress._meta.label, progress.pk, progress.identity] = progress.cursor or 0
        return stored


@contextmanager
def leased(
    model: type[Row], pk: object, database: Database, state: ConnectionState, until: float
) -> Iterator[Run[Row] | None]:
    """A run that keeps the others out until the Unix time ``until``. None if one is under way."""
    rows = model.objects.using(database.alias).filter(pk=pk)
    with state.untracked():
        progress, _ = rows.get_or_create(pk=pk)
        unchanged = rows.filter(leased_until=progress.leased_until, last_run=progress.last_run)
        is_ours = progress.leased_until < time() and unchanged.update(leased_until=until)
    if not is_ours:
        yield None
        return
    held = rows.filter(leased_until=until)
    run = Run(database, state, progress, held)
    try:
        yield run
    except BaseException:
        with state.untracked():
            held.update(leased_until=0)
        raise
    run.save(leased_until=0)


class Backlog(NamedTuple):
    """The changes that a consumer hasn't looked at, to any table."""

    changes: int
    #: The age of the oldest, in seconds.
    age: float


def backlog_of(progress: Progress, state: ConnectionState) -> Backlog:
    after = Outbox.objects.using(state.connection.alias).filter(batch__gt=progress.cursor or 0)
    with state.untracked():
        found = after.aggregate(rows=Count("*"), oldest=Min("created"), now=Min(Now()))
    changes = max(0, found["rows"] - len(progress.seen))
    return Backlog(changes, (found["now"] - found["oldest"]).total_seconds() if changes else 0)


def is_stalled(progress: Progress) -> bool:
    """Whether nobody has run the consumer lately, or is running it now."""
    return time() - max(progress.last_run, progress.leased_until) > STALLED_AFTER
