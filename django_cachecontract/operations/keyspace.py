"""Looks through the entries in Redis, for the operations that must."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from ..backends.redis.client import RedisClient
from ..backends.redis.ledger import new_owner
from ..freshness.follower import Follower

#: Keys per round trip, few enough to answer well within ``REDIS_TIMEOUT``.
BATCH = 100


def scan(link: RedisClient, prefix: bytes) -> Iterator[list[bytes]]:
    """The keys with a prefix, in batches. A key may come twice."""
    pattern = re.sub(rb"[][*?\\]", rb"\\\g<0>", prefix) + b"*"
    keys = link.breaker.call(lambda: link.client.scan_iter(match=pattern, count=1_000))
    while batch := link.breaker.call(lambda: list(islice(keys, BATCH))):
        yield batch


def send(
    link: RedisClient, commands: Sequence[tuple[Any, ...]], *, strict: bool = True
) -> list[Any]:
    """Run commands in one round trip. Unless ``strict``, a refused command gives its error."""

    def run() -> list[Any]:
        pipeline = link.client.pipeline(transaction=False)
        for command in commands:
            pipeline.execute_command(*command)
        return list(pipeline.execute(raise_on_error=strict))

    return link.breaker.call(run)


def valid_entries(
    follower: Follower, keys: Sequence[bytes], lasting: float = 0
) -> dict[bytes, bytes] | None:
    """The entries that a reader would accept, and that last so many seconds. None if unknown."""
    valid, start = {}, 0
    while batch := keys[start : start + BATCH]:
        # A lease of no length is none: nobody is going to load what is missing.
        sequence, found = follower.fetch(batch, new_owner(), 0, lasting) or (0, [])
        if not sequence:
            return None
        for key, (reply, _) in zip(batch, found, strict=False):
            if isinstance(reply, bytes):
                valid[key] = reply
        start += len(found)  # Large entries fill a reply before the batch ends.
    return valid
