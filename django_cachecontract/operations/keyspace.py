"""Looks through the entries in Redis, for the operations that must."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from itertools import islice

from ..backends.redis.client import RedisClient
from ..backends.redis.ledger import new_holder
from ..freshness.follower import Follower

#: Keys per round trip, few enough to answer well within ``REDIS_TIMEOUT``.
BATCH = 100


def scan(redis: RedisClient, prefix: bytes) -> Iterator[list[bytes]]:
    """The keys with a prefix, in batches. A key may come twice."""
    pattern = re.sub(rb"[][*?\\]", rb"\\\g<0>", prefix) + b"*"
    keys = redis.breaker.call(lambda: redis.client.scan_iter(match=pattern, count=1_000))
    while batch := redis.breaker.call(lambda: list(islice(keys, BATCH))):
        yield batch


def valid_entries(
    follower: Follower, keys: Sequence[bytes], lasting: float = 0
) -> dict[bytes, bytes] | None:
    """The entries that a reader would accept, and that last so many seconds. None if unknown."""
    valid: dict[bytes, bytes] = {}
    for start in range(0, len(keys), BATCH):
        batch = keys[start : start + BATCH]
        # A lease of no length is none: nobody is going to load what is missing.
        sequence, found = follower.fetch(batch, new_holder(), 0, lasting) or (0, [])
        if not sequence:
            return None
        replies = zip(batch, found, strict=True)
        valid |= {key: each.blob for key, each in replies if each.blob}
    return valid
