"""Follows the ledger in Redis when it can, and the outbox table when it can't.

The outbox also bridges each gap in the ledger, so process memory survives an outage, a flush or a
failover.
"""

from __future__ import annotations

import threading
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import NamedTuple

from .. import clock
from ..backends.connection_state import ConnectionState, Sight, Stamp
from ..backends.redis.breaker import RedisUnavailable
from ..backends.redis.ledger import GAP, Ledger, Report, split_keys
from ..context import next_sequence
from ..outbox import log
from ..planning.dependency_keys import EVERYTHING
from . import drain
from .catalog import Catalog
from .follower import Follower

#: How long a reader waits for somebody else's drain.
PATIENCE = 0.1
#: A larger jump between Redis's clock and ours means another server, whose watermark we distrust.
MAX_CLOCK_JUMP = 0.1
#: After an answer with no news, scopes only check that there still is none, for this long. That
#: check brings no watermark, so the proof ages meanwhile.
QUIET_SPELL = 0.05


class Request(NamedTuple):
    """The follower's state just before a question to the ledger."""

    position: bytes
    stint: int
    sequence: int
    time: float


class LedgerFollower(Follower):
    ledger: Ledger

    def __init__(self, catalog: Catalog, ledger: Ledger) -> None:
        super().__init__(catalog)
        self.ledger = ledger
        self._score = 0
        #: Rises on joining and on leaving the ledger. Answers from an earlier stint are void.
        self._stint = 0
        self._clock_offset = (0.0, 0.0)
        self._quiet_until = clock.NEVER
        self._joining = threading.Lock()
        self._draining = threading.Lock()

    def sync(self, state: ConnectionState, sequence: int, max_stale: float) -> bool:
        with suppress(RedisUnavailable):
            if self.stamp.position and not (self.synced > sequence and self.is_within(max_stale)):
                self._catch_up()
            if not self.stamp.position:
                self._join(state)
            if self.stamp.position and not self.is_within(max_stale / 2):
                self._renew(state, max_stale)
            if self.stamp.position:
                return self.synced > sequence and self.is_within(max_stale)
        return super().sync(state, sequence, max_stale)

    def catch_up_with_ledger(self) -> None:
        request = self._request()
        if not request.position:
            return
        try:
            if request.time < self._quiet_until and self.ledger.ends_at(request.position):
                with self._state:
                    if request.stint == self._stint:
                        self.synced = max(self.synced, request.sequence)
            else:
                self._catch_up()
        except RedisUnavailable:
            self.leave()

    async def try_catching_up(self) -> None:
        request = self._request()
        if request.position and (report := await self.ledger.try_catching_up(request.position)):
            self._absorb(request, report)

    def deliver(self, names: Collection[bytes], outbox_ids: Collection[int]) -> bool:
        super().deliver(names, outbox_ids)
        request, delivered, heard_back = self._request(), False, False
        try:
            with suppress(RedisUnavailable):
                report = self.ledger.deliver(request.position, names, outbox_ids)
                delivered, heard_back = True, self._absorb(request, report) is not None
        finally:
            if not heard_back:
                self.leave()  # Redis may still hold what we replaced.
        return delivered

    def fetch(
        self, keys: Sequence[bytes], owner: int, lease: float, min_ttl: float
    ) -> tuple[int, list[tuple[bytes | int, int]]] | None:
        request, sequence = self._request(), self.stamp.sequence
        if not request.position:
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
        return (stamp.sequence if stamp.position == report.position else sequence), found

    def leave(self) -> None:
        with self._state:
            self._leave()

    def _leave(self) -> None:
        self._stint += 1
        if self.stamp.position:
            self.stamp = Stamp(self.stamp.sequence, None)
            self.synced = 0

    def _request(self) -> Request:
        stint = self._stint
        return Request(self.stamp.position or b"", stint, next_sequence(), clock.now())

    def _catch_up(self) -> None:
        request = self._request()
        try:
            self._absorb(request, self.ledger.catch_up(request.position))
        except RedisUnavailable:
            self.leave()
            raise

    def _absorb(self, request: Request, report: Report) -> Stamp | None:
        """Apply the ledger's answer. Returns the stamp after it, or None if it was of no use."""
        position, score, names, redis_now = report.position, report.score, report.names, report.now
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
            self._quiet_until = clock.NEVER if names else now + QUIET_SPELL
            if score > self._score:  # Another thread may have brought a later answer.
                self._hear(set(split_keys(names)) if type(names) is bytes else {EVERYTHING}, now)
                self._score, self.stamp = score, Stamp(self.stamp.sequence, position)
            if score == self._score and report.cursor:
                # Where to go on from in the outbox. The newest mark is the first that a restore of
                # the database would remove, and Redis may not be there to notice.
                self._cursor, newest = report.cursor, report.newest_outbox_id
                self._seen = {int(newest)} if newest.removeprefix(b"-").isdigit() else set()
            self.fresh_as_of = max(self.fresh_as_of, request.time - report.watermark_age)
            self.synced = max(self.synced, request.sequence)
            return self.stamp

    def _join(self, state: ConnectionState) -> None:
        """Trust Redis only after a drain of our own: it may have missed or lost anything."""
        if not self.ledger.redis.breaker.would_allow or not self._may_drain(state):
            return
        if not self._joining.acquire(timeout=0 if self.ledger.redis.breaker.is_open else PATIENCE):
            return
        try:
            for _ in range(3):
                if self.stamp.position:
                    break
                stint = self._stint
                step = self._drain(state, exclusive=False)
                if step and step.finished:
                    # The outbox covers all before the drain's start, and the ledger all after it.
                    if self._follow_outbox(state, next_sequence(), 0):
                        self._start_at(step.start.report, step.start.time, stint)
                    break
                if state.sight() is Sight.OLD:
                    break
        finally:
            self._joining.release()
        if self.stamp.position:
            self._catch_up()

    def _start_at(self, report: Report, asked: float, stint: int) -> None:
        with self._state:
            if stint == self._stint:
                self._stint += 1
                self._seen.clear()
                # The outbox has proved more, but not of the entries in Redis.
                self.fresh_as_of = min(self.fresh_as_of, asked)
                self._score, self.stamp = report.score, Stamp(self.stamp.sequence, report.position)
                self._clock_offset = (report.now / 1e6 - clock.now(), report.now / 1e6 - asked)

    def _renew(self, state: ConnectionState, max_stale: float) -> None:
        """The watermark is ageing: one reader drains in Celery's place."""
        may_drain = self._may_drain(state)
        if may_drain:
            self._drain_in_turn(state, exclusive=True)
        deadline = clock.now() + (PATIENCE if may_drain else 0)
        while self.stamp.position and not self.is_within(max_stale) and clock.now() < deadline:
            clock.sleep(0.005)
            self._catch_up()
        if self.stamp.position and not self.is_within(max_stale) and self._may_drain(state):
            self._drain_in_turn(state, exclusive=False)  # That drainer may have died.

    def _drain_in_turn(self, state: ConnectionState, *, exclusive: bool) -> None:
        if self._draining.acquire(blocking=False):
            try:
                self._drain(state, exclusive=exclusive)
                self._catch_up()
            finally:
                self._draining.release()

    def _drain(self, state: ConnectionState, *, exclusive: bool) -> drain.Step | None:
        try:
            step = drain.step(state, self.catalog, self.ledger, exclusive=exclusive)
        except RedisUnavailable:
            self.leave()
            raise
        if step:
            backlog = 0 if step.finished else log.BATCH_ROWS
            self.unnumbered = max(
                self.unnumbered, step.delivered + len(step.start.outbox_ids), backlog
            )
        return step

    def _may_drain(self, state: ConnectionState) -> bool:
        if self._may_read(state) and state.sight() is not Sight.OLD:
            return True
        self.has_been_blocked = True
        return False
