"""Follows the ledger in Redis when it can, and the outbox table when it can't.

A process *joins* the ledger after a drain of its own, and *leaves* it whenever Redis may have lost
something. The outbox bridges the time between, so process memory survives an outage, a flush or a
failover.

Catching up is bounded. A process that is further behind than the ledger's log reaches doesn't hear
what it missed. It asks about the entries that it used last, and distrusts the rest of its memory.
"""

from __future__ import annotations

import threading
from collections.abc import Collection, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import NamedTuple

from .. import clock, tallies
from ..backends.connection_state import ConnectionState
from ..backends.memory import memory
from ..backends.redis.breaker import RedisUnavailable
from ..backends.redis.ledger import (
    DrainStart,
    Found,
    Ledger,
    LedgerReport,
    offset_of,
    parse_number,
    split_keys,
)
from ..backends.transaction import Sight, Stamp
from ..context import next_sequence
from ..outbox import log
from ..planning.dependency_keys import ERASE, EVERYTHING, SWITCHES
from . import drain
from .catalog import Catalog
from .follower import Follower, under_lock

#: How long a reader waits for somebody else's drain.
PATIENCE = 0.1
#: A larger jump between Redis's clock and ours means another server, whose watermark we distrust.
MAX_CLOCK_JUMP = 0.1
#: After an answer with no news, scopes only check that there still is none, for this long. That
#: check brings no watermark, so ``fresh_as_of`` ages meanwhile.
QUIET_SPELL = 0.05
#: How many dependency keys a process that is far behind asks about.
MAX_RECHECKED = 500


class Question(NamedTuple):
    """The follower's state just before it asks the ledger."""

    position: bytes
    membership: int
    sequence: int
    time: float


class LedgerFollower(Follower):
    ledger: Ledger

    def __init__(self, catalog: Catalog, ledger: Ledger) -> None:
        super().__init__(catalog)
        self.ledger = ledger
        #: Rises on joining and on leaving, which voids the answers that are on their way.
        self._membership = 0
        #: The client's count on joining.
        self._reconnections = 0
        #: The least and the most by which Redis's clock was ahead of ours, at its last answer.
        self._clock_offset = (0.0, 0.0)
        self._quiet_until = clock.NEVER
        self._joining = threading.RLock()
        self._draining = threading.RLock()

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
        question = self._question()
        if not question.position:
            return
        try:
            if question.time < self._quiet_until and self.ledger.ends_at(question.position):
                self._absorb(question, None)
            else:
                self._catch_up()
        except RedisUnavailable:
            self.leave()

    async def try_catching_up(self) -> None:
        question = self._question()
        if question.position and (report := await self.ledger.try_catching_up(question.position)):
            self._absorb(question, report)

    def deliver(self, keys: Collection[bytes], outbox_ids: Collection[int]) -> bool:
        delivered = heard_back = False
        try:
            super().deliver(keys, outbox_ids)
            question = self._question()
            with suppress(RedisUnavailable):
                report = self.ledger.deliver(question.position, keys, outbox_ids)
                delivered = True
                heard_back = self._absorb(question, report) is not None
        finally:
            if not heard_back:
                # Redis may not have invalidated what this write changed, so stop reading it.
                self.leave()
        return delivered

    def fetch(
        self, keys: Sequence[bytes], holder: int, lease: float, min_ttl: float
    ) -> tuple[int, list[Found]] | None:
        found: list[Found] = []
        valid_at: list[int] = []
        try:
            while len(found) < len(keys):  # Large entries take several replies.
                question, before = self._question(), self.stamp
                if not question.position:
                    break
                rest, is_quiet = keys[len(found) :], question.time < self._quiet_until
                report, more = self.ledger.fetch(
                    question.position, rest, holder, lease, min_ttl, is_quiet
                )
                found += more
                if (after := self._absorb(question, report)) is None:
                    break
                # Redis judged these entries as of this reply. If another thread has since heard of
                # later invalidations, date them from before the fetch, so that those still apply.
                head = report.position if report else question.position
                valid_at.append((after if after.position == head else before).sequence)
            else:
                return min(valid_at, default=0), found
        except RedisUnavailable:
            self.leave()
        return (0, found + [Found()] * (len(keys) - len(found))) if found else None

    def leave(self) -> None:
        with self._state:
            self._leave()

    def _leave(self) -> None:
        self._membership += 1
        if self.stamp.position:
            self.synced, self.synced_at = 0, clock.NEVER
            self.stamp = Stamp(self.stamp.sequence, None)

    def _question(self) -> Question:
        membership = self._membership  # First, so that the position is never the older of the two.
        return Question(self.stamp.position or b"", membership, next_sequence(), clock.now())

    def _catch_up(self) -> None:
        question = self._question()
        try:
            self._absorb(question, self.ledger.catch_up(question.position))
        except RedisUnavailable:
            self.leave()
            raise

    def _has_reconnected(self) -> bool:
        """A promoted replica or a restarted server may have our position, and not what followed."""
        return self._reconnections != self.ledger.redis.reconnections

    def _absorb(self, question: Question, report: LedgerReport | None) -> Stamp | None:
        """Apply the ledger's answer. Returns the stamp after it, or None if it was of no use.

        In a quiet spell, no report means no news.
        """
        if report is None:
            with self._state:
                if question.membership != self._membership:
                    return None
                if self._has_reconnected():
                    self._leave()
                    return None
                self._note_check(question.sequence, question.time)
                return self.stamp
        if not question.position:
            return None
        now, head, rechecked = clock.now(), report.position, None
        if report.news is None:
            rechecked = _keys_used_last()
            changed = self.ledger.recheck(question.position, head, rechecked)
        else:
            changed = set(split_keys(report.news))
        with self._state:
            position = self.stamp.position
            if question.membership != self._membership or not position:
                return None
            low, high = self._clock_offset
            offset = (report.now / 1e6 - now, report.now / 1e6 - question.time)
            jumped = offset[0] - high > MAX_CLOCK_JUMP or low - offset[1] > MAX_CLOCK_JUMP
            # Another thread may have brought a later answer, or one from another history.
            ahead = head != position and offset_of(head) - offset_of(position)
            forked = head != position and not ahead
            if changed is None or jumped or forked or self._has_reconnected():
                self._leave()
                return None
            self._clock_offset = offset
            self._quiet_until = now + QUIET_SPELL if head == question.position else clock.NEVER
            if ahead > 0:
                self._hear(changed, now)
                if rechecked:
                    self.invalidations.forget_all_but(rechecked)
                    tallies.project.events["fell_behind"] += 1
                self.stamp = Stamp(self.invalidations.sequence, head)
            if ahead >= 0 and (cursor := report.cursor):
                # Where to go on from in the outbox, should we leave. The newest row is the first
                # that a restore of the database would remove, and Redis may not be there to notice.
                self._cursor, newest = cursor, parse_number(report.newest_outbox_id)
                self._seen = {newest} if newest else set()
            self.fresh_as_of = max(self.fresh_as_of, question.time - report.watermark_age)
            self._note_check(question.sequence, question.time)
            return self.stamp

    def _join(self, state: ConnectionState) -> None:
        """Trust Redis only after a drain of our own: it may have missed or lost anything."""
        breaker = self.ledger.redis.breaker
        if breaker.would_allow and self._may_drain(state):
            under_lock(
                self._joining, 0 if breaker.is_open else PATIENCE, lambda: self._enter(state)
            )
            if self.stamp.position:
                self._catch_up()

    def _enter(self, state: ConnectionState) -> None:
        for _ in range(3):
            if self.stamp.position:
                return
            membership = self._membership
            step = self._drain(state, exclusive=False)
            reconnections = self.ledger.redis.reconnections
            if step and step.finished and step.start.reconnections == reconnections:
                # The outbox covers all before the drain's start, and the ledger all after it.
                if self._follow_outbox(state, next_sequence(), 0):
                    self._start_at(step.start, membership)
                return
            if state.sight() is Sight.OLD:
                return

    def _start_at(self, start: DrainStart, membership: int) -> None:
        with self._state:
            if membership == self._membership:
                self._membership += 1
                self._seen.clear()
                # Reading the outbox made memory fresh as of a later time. But from now on we serve
                # entries from Redis too, and those are only as fresh as the drain's start.
                self.fresh_as_of = min(self.fresh_as_of, start.time)
                redis_now = start.report.now / 1e6
                self._clock_offset = (redis_now - clock.now(), redis_now - start.time)
                self._reconnections = start.reconnections
                self.stamp = Stamp(self.stamp.sequence, start.report.position)

    def _renew(self, state: ConnectionState, max_stale: float) -> None:
        """The watermark is ageing: one reader drains in Celery's place."""
        may_drain = self._may_drain(state)
        if may_drain:
            self._drain_alone(state, exclusive=True)
        deadline = clock.now() + (PATIENCE if may_drain else 0)
        while self.stamp.position and not self.is_within(max_stale) and clock.now() < deadline:
            clock.sleep(0.005)
            self._catch_up()
        if self.stamp.position and not self.is_within(max_stale) and self._may_drain(state):
            self._drain_alone(state, exclusive=False)  # That drainer may have died.

    def _drain_alone(self, state: ConnectionState, *, exclusive: bool) -> None:
        def drain_and_catch_up() -> None:
            self._drain(state, exclusive=exclusive)
            self._catch_up()

        under_lock(self._draining, 0, drain_and_catch_up)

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


def _keys_used_last() -> set[bytes]:
    """The keys that concern every process, and those of the entries that this one used last."""
    keys = {EVERYTHING, SWITCHES, ERASE}
    partitions = sorted(memory().partitions.copy().values(), key=attrgetter("used"), reverse=True)
    for partition in partitions[:MAX_RECHECKED]:
        for _, entry in reversed(partition.items()[-MAX_RECHECKED:]):
            if len(entry.dependency_keys) < MAX_RECHECKED:
                keys.update(entry.dependency_keys)
            if len(keys) >= MAX_RECHECKED:
                return keys
    return keys
