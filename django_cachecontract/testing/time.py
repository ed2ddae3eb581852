"""Lets time pass for the cache, without waiting."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from glob import escape

from redis import RedisError

from .. import clock
from ..conf import positive_number
from ..freshness.database import databases


@dataclass
class _Ahead:
    # Never frozen, or a reader that waits for another's load would wait for ever.
    real: Callable[[], float]
    seconds: float = 0

    def __call__(self) -> float:
        return self.real() + self.seconds


def advance_clock(by: float | timedelta) -> None:
    """Age every entry, and every check of freshness.

    There is nothing to undo: the cache measures only ages, and its clock must never run back.
    """
    seconds = positive_number(by)
    if seconds is None:
        raise ValueError(f"advance_clock() takes positive seconds or a timedelta, not {by!r}.")
    ahead = clock.now if isinstance(clock.now, _Ahead) else _Ahead(clock.now)
    ahead.seconds += seconds
    clock.now = ahead
    _age_redis_entries(int(seconds * 1000))


def _age_redis_entries(milliseconds: int) -> None:
    """Redis expires entries by its own clock. Only those of the databases in use are touched."""
    followers = [database.follower for database in list(databases.values())]
    for prefix, redis in {
        f.ledger.entry_prefix: f.ledger.redis for f in followers if f.ledger
    }.items():
        with suppress(RedisError):
            for key in set(redis.client.scan_iter(escape(prefix) + b"*", count=1000)):
                if (left := redis.client.pttl(key)) > 0:
                    redis.client.pexpire(key, left - milliseconds)
