"""The ledger: one database's recent invalidations in Redis, in the order of their delivery.

Each delivery appends its dependency keys, and ends at a new *position*: an offset, which counts
8-byte words, and a random number. A position never occurs again, even after Redis is restored from
a snapshot, so it stands for the whole history up to it. The latest position is the *head*.

An entry carries the position that its loader saw before the load. The rule:

    It is valid while that position is in the ledger and none of its dependency keys comes later.

A write commits before it is delivered. So if it was delivered by that position, the load saw it,
and if it was delivered later, the rule finds it. That holds while *the ledger never has a position
without everything that came after it*. The same history is kept in two forms, and each ensures it:

* The **index** answers "has this key been invalidated since?". It is a hash from each dependency
  key and each position to its latest offset, and holds the head. Redis keeps or loses a hash whole.
  When full it becomes the old index, and the one before is dropped. The old index is consulted
  only together with the current one, and is deleted if that is lost.
* The **log** answers "what have I missed?". It is a string of the latest words: each delivery's
  keys, then the end of its position. Processes read it with GETRANGE, which only copies bytes, and
  believe a stretch only if it starts with their own position and ends with the head. Its front is
  cut off as it grows. A process that it no longer reaches asks the index instead.

A small hash, the **state**, has a copy of the head, and the drain's cursor and watermark.

So eviction, a flush, a restore or garbage can only cause misses. They can also lose deliveries,
and ``freshness.drain`` bounds how long that lasts. ``ledger.lua`` has the operations.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cache
from importlib.resources import files
from math import ceil, inf
from struct import Struct
from typing import Any, NamedTuple, Protocol, cast

import msgspec
from redis.exceptions import ResponseError

from ... import clock
from ...conf import config
from ...planning.dependency_keys import DEPENDENCY_KEY_BYTES as WORD
from .breaker import RedisUnavailable
from .client import RedisClient, Script
from .connection import Command

_SCRIPT = Script((files(__package__) / "ledger.lua").read_bytes())

#: Of entries and of the ledger. Releases with different formats share no key in Redis, and
#: invalidate for each other through the outbox.
FORMAT = "3"
POSITION_BYTES = 12
#: The log holds at least this many words, and no process reads more to catch up. As in the script.
LOG_WORDS = 16_384
#: This much of the log is asked for with each question, before anyone knows how much is new.
FIRST_READ_BYTES = 2**16
#: Other clients wait while the script runs, so it gets this many bytes at a time.
MAX_STORED_AT_ONCE = 2**22
#: As much of an entry as the script reads: its position, its count and its dependency keys.
LONGEST_HEADER = 2**14


class Found(msgspec.Struct):
    """What Redis has for one key: a valid entry, or else a lease."""

    blob: bytes | None = None
    milliseconds_left: int = 0
    holder: int | None = None
    was_invalidated: bool = False


class LedgerReport(NamedTuple):
    """The ledger's answer to "what have I missed?"."""

    #: The log's words since the caller's position. None if the log doesn't have them.
    news: bytes | None
    #: The head. Empty if there is no ledger.
    position: bytes
    #: Both in microseconds, on Redis's clock.
    now: int
    watermark: int
    raw_cursor: bytes
    #: Of the latest commit that the cursor doesn't cover yet. Empty if there is none.
    newest_outbox_id: bytes

    @property
    def cursor(self) -> int | None:
        return int(self.raw_cursor) if self.raw_cursor.isdigit() else None

    @property
    def watermark_age(self) -> float:
        """Seconds. A watermark from the future was set by another server's clock."""
        return (self.now - self.watermark) / 1e6 if 0 < self.watermark <= self.now else inf


class DrainStart(NamedTuple):
    report: LedgerReport
    outbox_ids: set[int]
    nonce: int
    #: This process's clock and ``RedisClient.reconnections``, just before the request.
    time: float
    reconnections: int


class DrainedPage(Protocol):
    """What the ledger needs to know of a page of the outbox."""

    cursor: int
    complete: bool
    rewound: bool
    unnumbered: list[int]
    settled: list[int]


@cache
def _words(count: int) -> Struct:
    return Struct(f"{WORD}s" * count)


def split_keys(packed: bytes) -> list[bytes]:
    """Several times as quick as slicing. It goes by 256s, so that there are few formats to keep."""
    keys: list[bytes] = []
    count = len(packed) // WORD
    for done in range(0, count, 256):
        keys += _words(min(256, count - done)).unpack_from(packed, done * WORD)
    return keys


def new_holder() -> int:
    """A random number that Lua holds exactly, and never 0. It identifies a lease's holder."""
    return int.from_bytes(os.urandom(6)) + 1


def offset_of(position: bytes) -> int:
    return int.from_bytes(position[:6])


def parse_number(text: bytes) -> int:
    """Garbage gives 0, which is no watermark and no row's outbox id."""
    return int(text) if text.removeprefix(b"-").isdigit() and len(text) < 21 else 0


def _log_start(offset: int) -> int:
    """The offset of the log's first word, when its last is at ``offset``. As in the script."""
    return max(0, offset // LOG_WORDS - 1) * LOG_WORDS


def _between(position: bytes, head: bytes, stretch: bytes) -> bytes | None:
    """The words after ``position`` up to ``head``, if this stretch of the log has both."""
    end = (offset_of(head) - offset_of(position) + 1) * WORD
    if (
        end > WORD
        and stretch[:WORD] == position[-WORD:]
        and stretch[end - WORD : end] == head[-WORD:]
    ):
        return stretch[WORD:end]
    return None


def report_of(position: bytes, replies: list[Any]) -> LedgerReport:
    """From the replies to ``Ledger.check_commands()``."""
    (head, watermark, cursor, newest), (seconds, microseconds), stretch = replies
    head = head if head and len(head) == POSITION_BYTES else b""
    return LedgerReport(
        b"" if head == position else _between(position, head, stretch),
        head,
        int(seconds) * 1_000_000 + int(microseconds),
        parse_number(watermark or b""),
        cursor or b"",
        newest or b"",
    )


def _spaced(outbox_ids: Iterable[int]) -> str:
    return " ".join(map(str, outbox_ids))


class Ledger:
    """One database's share of Redis: its ledger, its leases and its entries."""

    def __init__(self, redis: RedisClient, identity: str) -> None:
        self.redis = redis
        self.identity = identity
        #: Entries spread over a cluster. All else shares the slot that the braces choose.
        self.entry_prefix = f"{redis.key_prefix}cc:{identity}:".encode()
        self.slot_prefix = f"{redis.key_prefix}cc:{{{identity}}}:".encode()
        names = ("ledger", "old-ledger", "log", "state", "outbox-ids", "drain")
        self._drain_keys = [self.slot_prefix + f"{FORMAT}:{name}".encode() for name in names]
        self._keys = self._drain_keys[:-1]
        _, _, self._log, self._state, _ = self._keys

    def catch_up(self, position: bytes = b"") -> LedgerReport:
        if not (position and self.redis.has_one_slot):  # A cluster has no one TIME to ask for.
            return cast(LedgerReport, self._run_from(position, self._keys, (b"catch_up",))[0])
        replies = self._call(self.redis.ask_all, self.check_commands(position))
        report = report_of(position, replies)
        if report.news is None:
            return report._replace(news=self._news(position, report.position, b""))
        return report

    async def try_catching_up(self, position: bytes) -> LedgerReport | None:
        """``catch_up()`` on the event loop. None if it takes more than one quick round trip."""
        replies = await self.redis.try_on_loop(self.check_commands(position))
        report = replies and report_of(position, replies)
        return report if report and report.news is not None else None

    def check_commands(self, position: bytes) -> tuple[Command, ...]:
        """What every scope asks, so not a script, which would cost Redis five times as much."""
        progress = (b"HMGET", self._state, b"head", b"watermark", b"cursor", b"newest")
        return progress, (b"TIME",), self._first_read(position)

    def ends_at(self, position: bytes) -> bool:
        """Whether there is nothing to catch up on."""
        return bool(self._call(self.redis.ask, b"HGET", self._state, b"head") == position)

    def recheck(self, position: bytes, head: bytes, keys: Iterable[bytes]) -> set[bytes] | None:
        """Those of the keys that may have been invalidated between the two positions.

        None if Redis has lost some of that history.
        """
        reply = head and self._run(self._keys, b"recheck", position, head, b"".join(keys))
        return set(split_keys(reply)) if head and reply is not None else None

    def deliver(
        self, position: bytes, keys: Collection[bytes], outbox_ids: Iterable[int]
    ) -> LedgerReport:
        args = (b"deliver", b"".join(keys), new_holder(), config().LEDGER_SIZE, _spaced(outbox_ids))
        return cast(LedgerReport, self._run_from(position, self._keys, args)[0])

    def fetch(
        self,
        position: bytes,
        keys: Sequence[bytes],
        holder: int,
        lease: float,
        min_ttl: float,
        is_quiet: bool = False,
    ) -> tuple[LedgerReport | None, list[Found]]:
        """Look up entries, and lease those that are missing or have under ``min_ttl`` seconds left.

        Once the entries come to a few megabytes, the remaining keys are left out. If the caller
        says that it ``is_quiet``, there is a report only if there is news.
        """
        script_keys = self._keys + self._leases(keys)
        unless = position if is_quiet else b""
        args = [b"fetch", len(keys), holder, ceil(lease * 1000), int(min_ttl * 1000), unless]
        if self.redis.has_one_slot:
            script_keys += keys
            report, reply = self._run_from(position, script_keys, args, is_quiet)
            blobs = reply[1::2]
        else:
            commands = [(verb, key) for key in keys for verb in ("GET", "PTTL")]
            read = self.redis.pipeline(commands, strict=False)
            read = [each if isinstance(each, bytes | int) else b"" for each in read]
            args += [each[:LONGEST_HEADER] if isinstance(each, bytes) else each for each in read]
            report, reply = self._run_from(position, script_keys, args)
            headers = enumerate(reply[1::2])
            blobs = [read[2 * i] if isinstance(each, bytes) else each for i, each in headers]
        return report, [
            Found(each, number) if type(each) is bytes else Found(None, 0, each, bool(number))
            for each, number in zip(blobs, reply[2::2], strict=True)
        ]

    def store(
        self,
        entries: Sequence[tuple[bytes, bytes, int]],
        leased: Sequence[bytes],
        holder: int,
        note_failures: Callable[[int], None],
    ) -> None:
        """Set ``(key, blob, milliseconds)`` entries and release leases, without waiting."""
        start = size = 0
        for end, (_, blob, _) in enumerate(entries):
            if size > MAX_STORED_AT_ONCE:
                self._store(entries[start:end], (), holder, note_failures)
                start, size = end, 0
            size += len(blob)
        self._store(entries[start:], leased, holder, note_failures)

    def _store(
        self,
        entries: Sequence[tuple[bytes, bytes, int]],
        leased: Sequence[bytes],
        holder: int,
        note_failures: Callable[[int], None],
    ) -> None:
        script_keys = self._keys + self._leases(leased)
        args: list[Any] = [b"store", len(leased), holder]
        count = len(entries)

        def finish(refused: int | None) -> None:
            note_failures(count if refused is None else refused)

        try:
            if self.redis.has_one_slot:
                for key, blob, lifetime in entries:
                    script_keys.append(key)
                    args += (blob, lifetime)
            else:
                commands = [("SET", key, blob, "PX", ms) for key, blob, ms in entries]
                replies = self.redis.pipeline(commands, strict=False)
                finish(sum(isinstance(reply, Exception) for reply in replies))
            self.redis.run(_SCRIPT, script_keys, args, finish)
        except RedisUnavailable:
            finish(None)

    def begin_drain(self, *, exclusive: bool, restart: int | None = None) -> DrainStart | None:
        """None if ``exclusive`` and another drain is running. At cursor ``restart``, start anew."""
        nonce, time, reconnections = new_holder(), clock.now(), self.redis.reconnections
        args = (nonce, int(exclusive), "" if restart is None else restart)
        reply = self._run(self._drain_keys, b"begin_drain", *args)
        if not reply:
            return None
        outbox_ids = set(map(parse_number, reply[1]))
        return DrainStart(LedgerReport(None, *reply[0]), outbox_ids, nonce, time, reconnections)

    def finish_drain(self, start: DrainStart, page: DrainedPage, keys: Collection[bytes]) -> bool:
        """Deliver the page, and publish the watermark if it was the last. False if overtaken."""
        before = start.report
        return bool(
            self._run(
                self._drain_keys,
                *(b"finish_drain", before.position, start.nonce, config().LEDGER_SIZE),
                *(before.raw_cursor, page.cursor, before.now if page.complete else ""),
                *(b"".join(keys), _spaced(page.unnumbered), _spaced(page.settled)),
                int(page.rewound),
            )
        )

    def _leases(self, keys: Sequence[bytes]) -> list[bytes]:
        return [self.slot_prefix + key[-32:] for key in keys]

    def _run(self, keys: list[bytes], *args: Any) -> Any:
        return self._call(self.redis.run, _SCRIPT, keys, args)

    def _run_from(
        self, position: bytes, keys: list[bytes], args: Sequence[Any], is_quiet: bool = False
    ) -> tuple[LedgerReport | None, list[Any]]:
        """Run an operation whose reply starts with a report, and add the log's news."""
        # Read the log in the same round trip. In a cluster it would take one of its own.
        if position and not is_quiet and self.redis.has_one_slot:
            first_read = self._first_read(position)
            reply, stretch = self._call(self.redis.run, _SCRIPT, keys, args, None, first_read)
        else:
            reply, stretch = self._call(self.redis.run, _SCRIPT, keys, args), b""
        if not (reported := reply[0]):
            return None, reply
        news = b"" if reported[0] == position else self._news(position, reported[0], stretch)
        return LedgerReport(news, *reported), reply

    def _news(self, position: bytes, head: bytes, stretch: bytes) -> bytes | None:
        since, until = offset_of(position), offset_of(head)
        if not 0 < since < until < since + LOG_WORDS:
            return None
        news = _between(position, head, stretch)
        # The first read may have been too short, and the log's front may be cut off at any time.
        for start in (_log_start(until), _log_start(until) + LOG_WORDS):
            if news is None and start < since:
                command = self._read(since - start, (until - since + 1) * WORD)
                news = _between(position, head, self._call(self.redis.ask, *command))
        return news

    def _first_read(self, position: bytes) -> Command:
        offset = offset_of(position)
        return self._read(offset - _log_start(offset), FIRST_READ_BYTES)

    def _read(self, nth_word: int, size: int) -> Command:
        first = (nth_word - 1) * WORD
        return b"GETRANGE", self._log, first, first + size - 1

    def _call(self, send: Callable[..., Any], *args: Any) -> Any:
        try:
            return send(*args)
        except RedisUnavailable as error:
            if isinstance(error.__cause__, ResponseError) and "WRONGTYPE" in str(error.__cause__):
                self.redis.breaker.close()  # Something else used our keys.
                self.redis.ask(b"UNLINK", *self._keys)
            raise
