"""Lists this release's watches in the database, and takes off those that nobody needs.

A writer has to report on every watch that some entry depends on, even if the entry comes from
another release, whose contracts it has never seen. So the watches are kept in a table.

**The invariant:** from before an entry is loaded until it is invalidated, every commit is checked
against a list that holds the entry's watches. It follows from four rules.

1. A writer's copy of the list is under ``MAX_AGE`` old when it commits. If it can't be sure of
   that, it records the write whether or not it seems to be watched (``capture/delivery.py``).
2. A watch is *active* once it has been listed for ``LISTING_DELAY``, which is longer. So every
   copy that is still in use holds it. Its ``listed`` time is set only after its row has
   committed, and both that time and its age come from the database's clock.
3. An entry is stored only while its watches are active.
4. Writers report on every row of the table, active or not. A row is deleted only a whole round
   after it became inactive, and the same transaction invalidates the entries that depend on it.

**Renewal.** A process moves ``listed`` forward for the watches that it needs, to a time that
leaves them active. **A round** runs at most once in ``ROUND``. It deletes the rows that the last
round made inactive, and clears ``listed`` on those that nobody has renewed since. Every process
is told to read the list again, and one that needs such a watch sets its time anew. That is all
that an earlier release, which never renews, has to do to keep its watches.
"""

from __future__ import annotations

import secrets
from collections.abc import Collection
from datetime import timedelta
from functools import lru_cache

import msgspec
from django.db.models import QuerySet
from django.db.models.functions import Now

from ..backends.connection_state import ConnectionState
from ..backends.databases.base import in_parts
from ..models import ListedWatch, Log
from ..outbox import log, upkeep
from ..planning.changes import Change
from ..planning.dependency_keys import SWITCHES, digest_of
from ..planning.watches import Watch

MAX_AGE = 1.0
LISTING_DELAY = MAX_AGE + 0.05
RENEW_AFTER = 3_600
ROUND = 24 * 3_600
#: The digest of a row that is no watch. Its time is the last round's, if that left work to do.
LAST_ROUND = "last round"
_RENEWED_AGE = timedelta(minutes=1)


@lru_cache(maxsize=20_000)
def decode(definition: str) -> Watch | None:
    try:
        return msgspec.json.decode(definition, type=Watch)
    except msgspec.DecodeError:
        return None  # It counts as unlisted, so no contract caches on the strength of it.


def start_log(state: ConnectionState) -> None:
    start = secrets.randbits(40)
    row = Log(nonce=secrets.token_hex(16), last_batch=start, pruned_through=start)
    Log.objects.using(state.connection.alias).bulk_create([row], ignore_conflicts=True)


def add(state: ConnectionState, watches: Collection[Watch]) -> None:
    """Outside a transaction, like ``activate``, so that the rows have committed before that."""
    rows = [
        ListedWatch(digest=watch.id, definition=msgspec.json.encode(watch).decode())
        for watch in sorted(watches, key=lambda watch: watch.id)
    ]
    _rows(state).bulk_create(rows, ignore_conflicts=True)


def activate(state: ConnectionState, watches: Collection[Watch]) -> None:
    """Start the delay for those whose time isn't set."""
    for rows in _rows_of(state, watches):
        rows.filter(listed=None).update(listed=Now())


def renew(state: ConnectionState, watches: Collection[Watch]) -> None:
    for rows in _rows_of(state, watches):
        rows.filter(listed__lt=Now() - _RENEWED_AGE).update(listed=Now() - _RENEWED_AGE)


def run_round(state: ConnectionState, prefix: str) -> Change | None:
    """Returns the change that it recorded, for delivery. None if no round was due."""
    rows, since = _rows(state), Now() - timedelta(seconds=ROUND)

    def work(last_batch: int) -> Change | None:
        last_round = rows.filter(digest=LAST_ROUND)
        if last_round.filter(listed__gte=since).exists():
            return None
        keys = [SWITCHES]
        if last_round.delete()[0]:
            for digest in rows.filter(listed=None).values_list("digest", flat=True):
                if rows.filter(digest=digest, listed=None).delete()[0]:
                    keys.append(digest_of(digest))  # ``Watch.key()``, even if it can't be decoded.
        if rows.filter(listed__lt=since).update(listed=None):
            rows.create(digest=LAST_ROUND, definition="null", listed=Now())
        change = Change.of_keys("UNLIST", *keys)
        log.append(state, prefix, change)
        return change

    return upkeep.with_log_locked(state, prefix, work)


def _rows(state: ConnectionState) -> QuerySet[ListedWatch]:
    return ListedWatch.objects.using(state.connection.alias)


def _rows_of(state: ConnectionState, watches: Collection[Watch]) -> list[QuerySet[ListedWatch]]:
    parts = in_parts(sorted(watch.id for watch in watches))
    return [_rows(state).filter(digest__in=part) for part in parts]
