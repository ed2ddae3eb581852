"""Keeps one process up to date with one database's changes, and knows how far it can prove that.

It follows the ledger in Redis when it can, and the outbox table when it can't. The outbox also
bridges each gap in the ledger, so process memory survives an outage, a flush or a failover.
"""

from __future__ import annotations

import threading
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import NamedTuple

from .. import clock
from ..context import next_ticket
from ..declarations.changes import ERASE, EVERYTHING, SWITCHES
from . import drain, outbox
from .catalog import Catalog
from .invalidations import Invalidations
from .ledger import GAP, Ledger, Report, split_names
from .link import RedisUnavailable
from .memory import memory
from .transactions import Sight, Stamp, Transaction

#: How long a reader waits for somebody else's drain, or for another thread's turn at the outbox.
PATIENCE = 0.1
#: A larger jump between Redis's clock and ours means another server, whose watermark we distrust.
MAX_CLOCK_JUMP = 0.1


class Request(NamedTuple):
    """The follower's state just before a question to the ledger."""

    position: bytes
    stint: int
    ticket: int
    time: float


class Follower:
    def __init__(self, catalog: Catalog, ledger: Ledger | None) -> None:
        self.catalog = catalog
        self.ledger = ledger
        self.invalidations = Invalidations()
        #: Its position is None unless the process is following the ledger.
        self.stamp = Stamp(self.invalidations.tick, None)
        #: Every change committed before this time has been heard of.
        self.proof = clock.NEVER
        #: Scopes with an earlier ticket have had their freshness check.
        self.synced = 0
        #: Rows that were met in the outbox, or written to it, and may need numbering.
        self.unnumbered = 0
        #: Set when a transaction kept a reader from catching up.
        self.was_blocked = False
        self._cursor: int | None = None
        self._seen: set[int] = set()
        self._score = 0
        #: Rises on joining and on leaving the ledger. Answers from an earlier stint are void.
        self._stint = 0
        self._clock_offset = (0.0, 0.0)
        self._state = threading.Lock()
        self._following = threading.Lock()
        self._joining = threading.Lock()
        self._draining = threading.Lock()

    def is_within(self, max_stale: float) -> bool:
        return clock.now() - self.proof < max_stale

    def sync(self, transaction: Transaction, ticket: int, max_stale: float) -> bool:
        """Catch up for the scope with this ticket. Returns whether the cache may be trusted."""
        if self.ledger:
            with suppress(RedisUnavailable):
                if self.stamp.position and not (self.synced > ticket and self.is_within(max_stale)):
                    self._catch_up(self.ledger)
                if not self.stamp.position:
                    self._join(self.ledger, transaction)
                if self.stamp.position and not self.is_within(max_stale / 2):
                    self._renew(self.ledger, transaction, max_stale)
                if self.stamp.position:
                    return self.synced > ticket and self.is_within(max_stale)
        return self._follow_outbox(transaction, ticket, max_stale) and self.is_within(max_stale)

    def catch_up_with_ledger(self) -> None:
        """The common part of ``sync()``, which needs no database connection."""
        if self.ledger and self.stamp.position:
            try:
                self._catch_up(self.ledger)
            except RedisUnavailable:
                return

    def deliver(self, names: Collection[bytes], marks: Collection[int]) -> bool:
        """Pass on this process's own commit. Returns whether others can now learn of it."""
        with self._state:
            self._hear(names, clock.now())
            self.unnumbered += len(marks)
            if self._cursor is not None and not self.stamp.position:
                self._seen.update(marks)
        if not self.ledger:
            return True
        request, delivered, heard_back = self._request(), False, False
        try:
            with suppress(RedisUnavailable):
                report = self.ledger.deliver(request.position, names, marks)
                delivered, heard_back = True, self._absorb(request, report) is not None
        finally:
            if not heard_back:
                self.leave()  # Redis may still hold what we replaced.
        return delivered

    def hear(self, names: Collection[bytes]) -> None:
        with self._state:
            self._hear(names, clock.now())

    def fetch(
        self, keys: Sequence[bytes], owner: bytes, lease: float, min_ttl: float
    ) -> tuple[int, list[tuple[bytes | int, int]]] | None:
        """Catch up and read entries in one round trip. Also gives the tick at which they held."""
        request, tick = self._request(), self.stamp.tick
        if not (self.ledger and request.position):
            return None
        try:
            report, found = self.ledger.fetch(request.position, keys, owner, lease, min_ttl)
        except RedisUnavailable:
            self.leave()
            return None
        stamp = self._absorb(request, report)
        if stamp is None:
            # Its entries can't be trusted, but the leases that it granted must still be released.
            return 0, found
        return (stamp.tick if stamp.position == report.position else tick), found

    def leave(self) -> None:
        """Stop trusting Redis until this process has drained the outbox into it."""
        with self._state:
            self._leave()

    def _leave(self) -> None:
        self._stint += 1
        if self.stamp.position:
            self.stamp = Stamp(self.stamp.tick, None)
            self.synced = 0

    def _hear(self, names: Collection[bytes], when: float) -> None:
        if not names:
            return
        if EVERYTHING in names or SWITCHES in names:
            self.catalog.expire(when)
        self.invalidations.add(names)
        self.stamp = Stamp(self.invalidations.tick, self.stamp.position)
        if EVERYTHING in names or ERASE in names:  # A gap may hide an erasure.
            memory().clear()

    # The ledger

    def _request(self) -> Request:
        stint = self._stint
        return Request(self.stamp.position or b"", stint, next_ticket(), clock.now())

    def _catch_up(self, ledger: Ledger) -> None:
        request = self._request()
        try:
            self._absorb(request, ledger.catch_up(request.position))
        except RedisUnavailable:
            self.leave()
            raise

    def _absorb(self, request: Request, report: Report) -> Stamp | None:
        """Apply the ledger's answer. Returns the stamp after it, or None if it was of no use."""
        position, score, names, redis_now, _, _ = report
        now = clock.now()
        with self._state:
            if request.stint != self._stint or not self.stamp.position:
                return None
            low, high = self._clock_offset
            offset = (redis_now / 1e6 - now, redis_now / 1e6 - request.time)
            jumped = offset[0] - high > MAX_CLOCK_JUMP or low - offset[1] > MAX_CLOCK_JUMP
            forked = score == self._score and position != self.stamp.position
            if names == GAP or jumped or forked:
                self._leave()
                return None
            self._clock_offset = offset
            if score > self._score:  # Another thread may have brought a later answer.
                self._hear(set(split_names(names)) if type(names) is bytes else {EVERYTHING}, now)
                self._score, self.stamp = score, Stamp(self.stamp.tick, position)
            if score == self._score:
                self._cursor = report.cursor or self._cursor
            self.proof = max(self.proof, request.time - report.watermark_age)
            self.synced = max(self.synced, request.ticket)
            return self.stamp

    def _join(self, ledger: Ledger, transaction: Transaction) -> None:
        """Trust Redis only after a drain of our own: it may have missed or lost anything."""
        if not ledger.link.breaker.would_allow or not self._may_drain(transaction):
            return
        if not self._joining.acquire(timeout=0 if ledger.link.breaker.is_open else PATIENCE):
            return
        try:
            for _ in range(3):
                if self.stamp.position:
                    break
                stint = self._stint
                step = self._drain(ledger, transaction, exclusive=False)
                if step and step.finished:
                    # The outbox covers all before the drain's start, and the ledger all after it.
                    if self._follow_outbox(transaction, next_ticket(), 0):
                        self._start_at(step.start.report, step.start.time, stint)
                    break
                if transaction.sight() is Sight.OLD:
                    break
        finally:
            self._joining.release()
        if self.stamp.position:
            self._catch_up(ledger)

    def _start_at(self, report: Report, asked: float, stint: int) -> None:
        with self._state:
            if stint == self._stint:
                self._stint += 1
                self._seen.clear()
                self._score, self.stamp = report.score, Stamp(self.stamp.tick, report.position)
                self._clock_offset = (report.now / 1e6 - clock.now(), report.now / 1e6 - asked)

    def _renew(self, ledger: Ledger, transaction: Transaction, max_stale: float) -> None:
        """The watermark is ageing: one reader drains in Celery's place."""
        if self._may_drain(transaction) and self._draining.acquire(blocking=False):
            try:
                self._drain(ledger, transaction, exclusive=True)
                self._catch_up(ledger)
            finally:
                self._draining.release()
        deadline = clock.now() + PATIENCE
        while self.stamp.position and not self.is_within(max_stale) and clock.now() < deadline:
            if transaction.is_open and self.was_blocked:
                break
            clock.sleep(0.005)
            self._catch_up(ledger)

    def _drain(
        self, ledger: Ledger, transaction: Transaction, *, exclusive: bool
    ) -> drain.Step | None:
        try:
            step = drain.step(transaction, self.catalog, ledger, exclusive=exclusive)
        except RedisUnavailable:
            self.leave()
            raise
        if step:
            backlog = 0 if step.finished else outbox.BATCH_ROWS
            self.unnumbered = max(self.unnumbered, step.delivered + len(step.start.marks), backlog)
        return step

    def _may_drain(self, transaction: Transaction) -> bool:
        if self._may_read(transaction) and transaction.sight() is not Sight.OLD:
            return True
        self.was_blocked = True
        return False

    # The outbox

    def _may_read(self, transaction: Transaction) -> bool:
        # Reading the outbox would make any two serializable writers conflict.
        return not (transaction.is_open and transaction.isolation() == "serializable")

    def _follow_outbox(self, transaction: Transaction, ticket: int, max_stale: float) -> bool:
        prefix = self.catalog.prefix
        if prefix is None or not self._may_read(transaction):
            self.was_blocked = True
            return False
        if not self._following.acquire(timeout=PATIENCE * 5):
            return False
        try:
            if self.synced > ticket and self.is_within(max_stale):
                return True  # Another thread's turn began after this scope did.
            return self._read_outbox(transaction, prefix)
        finally:
            self._following.release()

    def _read_outbox(self, transaction: Transaction, prefix: str) -> bool:
        time, ticket = clock.now(), next_ticket()
        old_snapshot = bool(transaction.began) and transaction.sight() is Sight.OLD
        if transaction.began and old_snapshot:
            time, ticket = transaction.began.time, transaction.began.ticket
        with self._state:
            cursor, seen = self._cursor, set(self._seen)
        page = outbox.read(transaction, prefix, cursor, seen)
        if not page.complete and not page.has_gap:
            # Starting afresh is quicker than reading a long backlog.
            cursor, page = None, outbox.read(transaction, prefix, None, ())
        if page.has_gap and old_snapshot:
            self.was_blocked = True
            return False  # The log may only look rewound because this snapshot is behind us.
        everything = cursor is None or page.has_gap
        names = {EVERYTHING} if everything else outbox.names_of(page.changes, self.catalog.watches)
        with self._state:
            began = transaction.began
            snapshot_holds_all = began is not None and began.stamp == self.stamp
            self._hear(names, time)
            if began and snapshot_holds_all:
                began.stamp = self.stamp
            if self.stamp.position:
                return False  # Another thread has joined the ledger meanwhile.
            self._cursor = page.cursor
            self._seen.difference_update(seen if everything else page.settled)
            self._seen.update(page.unnumbered)
            self.unnumbered = len(page.unnumbered) if page.complete else outbox.BATCH_ROWS
            if page.complete:
                self.proof = max(self.proof, time)
                self.synced = max(self.synced, ticket)
            return page.complete
