"""One database's share of Redis: its ledger, leases and entries. ``ledger.lua`` has the rules."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterable, Sequence
from importlib.resources import files
from math import ceil
from typing import Any, NamedTuple, Protocol

from redis.exceptions import ResponseError

from ... import clock
from ...conf import config
from ...planning.dependency_keys import DEPENDENCY_KEY_BYTES
from .breaker import RedisUnavailable
from .client import RedisClient, Script

_SCRIPT = Script((files(__package__) / "ledger.lua").read_bytes())

#: Other clients wait while the script runs, so it gets this many bytes at a time.
MAX_STORED_AT_ONCE = 2**22
#: As much of an entry as the script reads: its position, its count and its names.
LONGEST_HEADER = 2**14


class Report(NamedTuple):
    """The ledger's answer to "what have I missed?"."""

    position: bytes
    score: int
    #: The names since the caller's position, or GAP, or 1 if there are too many to send.
    names: bytes | int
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
        """Seconds. A watermark from the future was stamped by another server's clock."""
        return (self.now - self.watermark) / 1e6 if 0 < self.watermark <= self.now else float("inf")


GAP = 0


class DrainStart(NamedTuple):
    report: Report
    outbox_ids: set[int]
    nonce: bytes
    #: Just before the request, on this process's clock.
    time: float


class DrainedPage(Protocol):
    """What the ledger needs to know of a page of the outbox."""

    cursor: int
    complete: bool
    rewound: bool
    unnumbered: list[int]
    settled: list[int]


def split_keys(packed: bytes) -> list[bytes]:
    return [
        packed[i : i + DEPENDENCY_KEY_BYTES] for i in range(0, len(packed), DEPENDENCY_KEY_BYTES)
    ]


def new_owner() -> int:
    """A name for a lease's holder: a number that Lua holds exactly, and never 0."""
    return int.from_bytes(os.urandom(6)) + 1


def _words(outbox_ids: Iterable[int]) -> str:
    return " ".join(map(str, outbox_ids))


class Ledger:
    def __init__(self, link: RedisClient, identity: str) -> None:
        self.redis = link
        self.identity = identity
        #: Entries spread over a cluster. All else shares the slot that the braces choose.
        self.entry_prefix = f"{link.key_prefix}cc:{identity}:".encode()
        self.slot_prefix = f"{link.key_prefix}cc:{{{identity}}}:".encode()
        self._keys = [self.slot_prefix + name for name in (b"ledger", b"state", b"marks")]
        self._drain_keys = [*self._keys, self.slot_prefix + b"drain"]
        self._reconnections = link.reconnections

    def _run(self, keys: list[bytes], *args: Any) -> Any:
        return self._call(self.redis.run, _SCRIPT, keys, args)

    def _call(self, send: Callable[..., Any], *args: Any) -> Any:
        try:
            return send(*args)
        except RedisUnavailable as error:
            if isinstance(error.__cause__, ResponseError) and "WRONGTYPE" in str(error.__cause__):
                self.redis.breaker.close()  # Something else used our keys.
                self.redis.breaker.call(self.redis.client.delete, *self._keys)
            raise

    def _report(self, position: bytes, reply: Sequence[Any]) -> Report:
        report = Report(*reply)
        if not position or self._reconnections == self.redis.reconnections:
            return report
        # A promoted replica or a restarted server may hold our position and lack what came next.
        self._reconnections = self.redis.reconnections
        return report._replace(names=GAP)

    def catch_up(self, position: bytes) -> Report:
        return self._report(position, self._run(self._keys, b"catch_up", position))

    async def try_catching_up(self, position: bytes) -> Report | None:
        reply = await self.redis.try_on_loop(_SCRIPT, self._keys, (b"catch_up", position))
        return self._report(position, reply) if reply else None

    def ends_at(self, position: bytes) -> bool:
        """Whether there is nothing to catch up on. Quicker than asking the script."""
        newest = self._call(self.redis.ask, b"ZRANGE", self._keys[0], b"-1", b"-1")
        return bool(newest == [position] and self._reconnections == self.redis.reconnections)

    def deliver(
        self, position: bytes, names: Collection[bytes], outbox_ids: Iterable[int]
    ) -> Report:
        arguments = (b"".join(names), os.urandom(8), config().LEDGER_SIZE, _words(outbox_ids))
        return self._report(position, self._run(self._keys, b"deliver", position, *arguments))

    def fetch(
        self, position: bytes, keys: Sequence[bytes], owner: int, lease: float, min_ttl: float
    ) -> tuple[Report, list[tuple[bytes | int, int]]]:
        """For each key: a valid entry and its milliseconds left, or its lease's owner and whether
        an invalid entry was there. An entry with under ``min_ttl`` seconds left counts as missing.
        Once the entries come to a few megabytes, the remaining keys are left out.
        """
        script_keys = [*self._keys, *map(self._lease, keys)]
        args = [b"fetch", position, len(keys), owner, ceil(lease * 1000), int(min_ttl * 1000)]
        if self.redis.has_one_slot:
            script_keys += keys
        else:
            replies = self._pipeline([(verb, key) for key in keys for verb in ("GET", "PTTL")])
            replies = [reply if isinstance(reply, bytes | int) else b"" for reply in replies]
            args += [r[:LONGEST_HEADER] if isinstance(r, bytes) else r for r in replies]
        reply = self._run(script_keys, *args)
        found = reply[7::2]
        if not self.redis.has_one_slot:
            found = [
                replies[2 * i] if type(each) is bytes else each for i, each in enumerate(found)
            ]
        return self._report(position, reply[:7]), list(zip(found, reply[8::2], strict=True))

    def store(
        self,
        entries: Sequence[tuple[bytes, bytes, int]],
        leased: Sequence[bytes],
        owner: int,
        note_failures: Callable[[int], None],
    ) -> None:
        """Set ``(key, blob, milliseconds)`` entries and release leases, without waiting."""
        start = size = 0
        for end, (_, blob, _) in enumerate(entries):
            if size > MAX_STORED_AT_ONCE:
                self._store(entries[start:end], (), owner, note_failures)
                start, size = end, 0
            size += len(blob)
        self._store(entries[start:], leased, owner, note_failures)

    def _store(
        self,
        entries: Sequence[tuple[bytes, bytes, int]],
        leased: Sequence[bytes],
        owner: int,
        note_failures: Callable[[int], None],
    ) -> None:
        script_keys = [*self._keys, *map(self._lease, leased)]
        args: list[Any] = [b"store", b"", len(leased), owner]
        count = len(entries)

        def finish(refused: int | None) -> None:
            note_failures(count if refused is None else refused)

        try:
            if self.redis.has_one_slot:
                for key, blob, lifetime in entries:
                    script_keys.append(key)
                    args += (blob, lifetime)
            else:
                replies = self._pipeline(
                    [("SET", key, blob, "PX", ms) for key, blob, ms in entries]
                )
                finish(sum(isinstance(reply, Exception) for reply in replies))
            self.redis.run(_SCRIPT, script_keys, args, finish)
        except RedisUnavailable:
            finish(None)

    def begin_drain(self, *, exclusive: bool, restart: int | None = None) -> DrainStart | None:
        """None if ``exclusive`` and another drain is running. At cursor ``restart``, start anew."""
        nonce, time = os.urandom(8), clock.now()
        args = (nonce, int(exclusive), "" if restart is None else restart)
        reply = self._run(self._drain_keys, b"begin_drain", b"", *args)
        if not reply:
            return None
        # A mark that isn't a number matches no row, so the drain starts the set afresh.
        outbox_ids = {
            int(outbox_id) if outbox_id.removeprefix(b"-").isdigit() and len(outbox_id) < 21 else 0
            for outbox_id in reply[1]
        }
        return DrainStart(Report(*reply[0]), outbox_ids, nonce, time)

    def finish_drain(self, start: DrainStart, page: DrainedPage, names: Collection[bytes]) -> bool:
        """Deliver the page, and publish the watermark if it was the last. False if overtaken."""
        before = start.report
        return bool(
            self._run(
                self._drain_keys,
                *(b"finish_drain", before.position, start.nonce, config().LEDGER_SIZE),
                *(before.raw_cursor, page.cursor, before.now if page.complete else ""),
                *(b"".join(names), _words(page.unnumbered), _words(page.settled)),
                int(page.rewound),
            )
        )

    def _lease(self, key: bytes) -> bytes:
        return self.slot_prefix + key[-32:]

    def _pipeline(self, commands: list[tuple[Any, ...]]) -> list[Any]:
        def run() -> list[Any]:
            pipeline = self.redis.client.pipeline()
            for command in commands:
                pipeline.execute_command(*command)
            return list(pipeline.execute(raise_on_error=False))

        return self.redis.breaker.call(run)
