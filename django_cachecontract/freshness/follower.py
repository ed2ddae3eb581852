"""Keeps one process up to date with one database's changes, and knows as of when.

This follower reads the outbox table, which is all there is in embedded mode. ``LedgerFollower``
adds Redis, and comes back to this whenever Redis is away or has lost something.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import TypeVar

from .. import clock
from ..backends.connection_state import ConnectionState
from ..backends.memory import memory
from ..backends.redis.ledger import Found, Ledger
from ..backends.transaction import Sight, Stamp
from ..context import next_sequence
from ..outbox import log
from ..planning.dependency_keys import ERASE, EVERYTHING, SWITCHES
from .catalog import Catalog
from .invalidations import Invalidations

#: How long a reader waits for another thread that is reading the outbox.
LOCK_PATIENCE = 0.5

Result = TypeVar("Result")


def under_lock(lock: threading.RLock, patience: float, work: Callable[[], Result]) -> Result | None:
    """Do the work under the lock, or return None if that isn't free within ``patience``.

    A time limit can strike between any two lines here. An RLock knows whether we hold it.
    """
    try:
        if not lock.acquire(timeout=patience):
            return None
        result = work()
        lock.release()
    except BaseException:
        with suppress(RuntimeError):
            lock.release()
        raise
    return result


class Follower:
    ledger: Ledger | None = None

    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog
        self.invalidations = Invalidations()
        #: Its position is None unless the process is following the ledger.
        self.stamp = Stamp(self.invalidations.sequence, None)
        #: Every change committed before this time has been heard of.
        self.fresh_as_of = clock.NEVER
        #: Scopes with an earlier sequence number have had their freshness check.
        self.synced = 0
        #: The time just before that check.
        self.synced_at = clock.NEVER
        #: Rows that were met in the outbox, or written to it, and may need numbering.
        self.unnumbered = 0
        #: Set for good once a transaction has kept a reader from catching up: others will too.
        self.has_been_blocked = False
        self._cursor: int | None = None
        #: Outbox ids heard of after the cursor. If one vanishes, the database was restored.
        self._seen: set[int] = set()
        # Reentrant, because on Python 3.14 a signal handler can leave it held by its own thread.
        self._state = threading.RLock()
        self._following = threading.RLock()

    def is_within(self, max_stale: float) -> bool:
        return clock.now() - self.fresh_as_of < max_stale

    def sync(self, state: ConnectionState, sequence: int, max_stale: float) -> bool:
        """Catch up for the scope with this number. Returns whether the cache may be trusted."""
        return self._follow_outbox(state, sequence, max_stale) and self.is_within(max_stale)

    def deliver(self, keys: Collection[bytes], outbox_ids: Collection[int]) -> bool:
        """Pass on this process's own commit. Returns whether others can now learn of it."""
        with self._state:
            self._hear(keys, clock.now())
            self.unnumbered += len(outbox_ids)
            # A process that has stopped reading must not collect these for ever.
            has_room = len(self._seen) < log.PAGE_ROWS
            if self._cursor is not None and not self.stamp.position and has_room:
                self._seen.update(outbox_ids)
        return True

    def hear_undelivered(self, keys: Collection[bytes]) -> None:
        """Learn of a commit that Redis may not have been told of."""
        with self._state:
            self._hear(keys, clock.now())
        self.leave()

    def catch_up_with_ledger(self) -> None:
        """The common part of ``sync()``, which needs no database connection."""

    async def try_catching_up(self) -> None:
        """The same on the event loop, where that can be done without blocking it."""

    def fetch(
        self, keys: Sequence[bytes], holder: int, lease: float, min_ttl: float
    ) -> tuple[int, list[Found]] | None:
        """Catch up, and look up every key in Redis. None if this process isn't following Redis.

        The number is the sequence number at which the entries were valid. If it is 0 they can't be
        trusted, but the leases that were granted must still be released.
        """
        return None

    def leave(self) -> None:
        """Stop trusting Redis until this process has drained the outbox into it."""

    def _hear(self, keys: Collection[bytes], when: float) -> None:
        if not keys:
            return
        if EVERYTHING in keys or SWITCHES in keys:
            self.catalog.expire(when)
        self.invalidations.add(keys)
        self.stamp = Stamp(self.invalidations.sequence, self.stamp.position)
        if EVERYTHING in keys or ERASE in keys:  # EVERYTHING may stand for an erasure too.
            memory().clear()

    def _note_check(self, sequence: int, time: float) -> None:
        if sequence > self.synced:
            self.synced, self.synced_at = sequence, time

    def _may_read(self, state: ConnectionState) -> bool:
        # Reading the outbox would make any two serializable writers conflict.
        return not (state.is_open and state.isolation() == "serializable")

    def _follow_outbox(self, state: ConnectionState, sequence: int, max_stale: float) -> bool:
        prefix = self.catalog.prefix
        if prefix is None or not self._may_read(state):
            self.has_been_blocked = True
            return False

        def follow() -> bool:
            if self.synced > sequence and self.is_within(max_stale):
                return True  # Another thread's read began after this scope did.
            return self._read_outbox(state, prefix)

        return bool(under_lock(self._following, LOCK_PATIENCE, follow))

    def _read_outbox(self, state: ConnectionState, prefix: str) -> bool:
        time, sequence = clock.now(), next_sequence()
        old_snapshot = bool(state.began) and state.sight() is Sight.OLD
        if state.began and old_snapshot:
            time, sequence = state.began.time, state.began.sequence
        with self._state:
            cursor, seen = self._cursor, set(self._seen)
        page = log.read(state, prefix, cursor, seen)
        if not page.complete and not page.has_gap:
            # Starting afresh is quicker than reading a long backlog.
            cursor, page = None, log.read(state, prefix, None, ())
        if page.has_gap and old_snapshot:
            self.has_been_blocked = True
            return False  # The log may only look rewound because this snapshot is behind us.
        everything = cursor is None or page.has_gap
        watches = self.catalog.watches
        keys = {EVERYTHING} if everything else log.dependency_keys_of(page.changes, watches)
        with self._state:
            began = state.began
            # What a transaction has just read from the outbox is in its own snapshot too.
            snapshot_holds_all = began is not None and began.stamp == self.stamp
            self._hear(keys, time)
            if began and snapshot_holds_all:
                began.stamp = self.stamp
            if self.stamp.position:
                return False  # Another thread has joined the ledger meanwhile.
            self._cursor = page.cursor
            self._seen.difference_update(seen if everything else page.settled)
            self._seen.update(page.unnumbered)
            self.unnumbered = len(page.unnumbered) if page.complete else log.BATCH_ROWS
            if page.complete:
                self.fresh_as_of = max(self.fresh_as_of, time)
                self._note_check(sequence, time)
            return page.complete
