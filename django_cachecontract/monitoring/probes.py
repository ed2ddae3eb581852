"""Asks the databases and Redis how they are. A failure is an answer, never an exception."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from django import db
from django.db.models import Count, Min
from django.db.models.functions import Now
from redis.exceptions import ResponseError

from ..backends.redis.breaker import RedisUnavailable
from ..backends.redis.client import redis_client
from ..freshness.database import databases, open_database
from ..models import Outbox
from ..models.bookkeeping import UNNUMBERED

#: A longer backlog is reported as this long.
MAX_BACKLOG = 100_000
KEY_SAMPLE = 2_000


@dataclass(frozen=True, kw_only=True)
class DatabaseHealth:
    alias: str
    #: False for a replica, or a database without the package's tables.
    caches: bool = False
    #: Changes that no drain has dealt with yet, and the age of the oldest in seconds.
    backlog: int = 0
    backlog_age: float | None = None
    #: Seconds. None in embedded mode, with Redis down, and before the first drain.
    watermark_age: float | None = None
    error: str | None = None


@dataclass(frozen=True, kw_only=True)
class RedisHealth:
    #: This process's breaker. Other processes report theirs through the statistics.
    breaker_open: bool
    used_memory: int = 0
    #: Zero when there is no limit.
    max_memory: int = 0
    #: The share of ``maxmemory`` in use, on the fullest node.
    fullness: float | None = None
    evicted_keys: int = 0
    policy: str = ""
    error: str | None = None


def probe_database(alias: str) -> DatabaseHealth:
    try:
        database, state = open_database(alias)
        database.refresh(state)
        if database.identity is None:
            return DatabaseHealth(alias=alias)
        cursor, age = None, float("inf")
        if ledger := database.follower.ledger:
            with suppress(RedisUnavailable):
                report = ledger.catch_up()
                cursor, age = report.cursor, report.watermark_age
        waiting = Outbox.objects.using(alias).filter(batch__gt=cursor or UNNUMBERED - 1)
        with state.untracked():
            found = waiting[:MAX_BACKLOG].aggregate(count=Count("pk"), age=Now() - Min("created"))
    except (db.Error, AssertionError) as error:  # A TestCase forbids the aliases it doesn't list.
        return DatabaseHealth(alias=alias, error=type(error).__name__)
    return DatabaseHealth(
        alias=alias,
        caches=True,
        backlog=found["count"],
        backlog_age=max(0, found["age"].total_seconds()) if found["count"] else None,
        watermark_age=age if age < float("inf") else None,
    )


def probe_redis() -> RedisHealth | None:
    """None in embedded mode."""
    if (redis := redis_client()) is None:
        return None
    try:
        nodes = redis.breaker.call(lambda: [_info(node) for node in redis.primaries()])
    except RedisUnavailable as error:
        return RedisHealth(breaker_open=redis.breaker.is_open, error=str(error))
    shares = [node["used_memory"] / node["maxmemory"] for node in nodes if node.get("maxmemory")]
    return RedisHealth(
        breaker_open=redis.breaker.is_open,
        used_memory=sum(node.get("used_memory", 0) for node in nodes),
        max_memory=sum(node.get("maxmemory", 0) for node in nodes),
        fullness=max(shares, default=None),
        evicted_keys=sum(node.get("evicted_keys", 0) for node in nodes),
        policy=nodes[0].get("maxmemory_policy", ""),
    )


def _info(node: Any) -> dict[str, Any]:
    try:
        return dict(node.info())
    except ResponseError:  # INFO may be denied to this user, which is no reason to stop caching.
        return {}


def keys_in_redis(label: str) -> int | None:
    """A contract's entries, estimated from one page of SCAN. None if Redis can't say."""
    if (redis := redis_client()) is None:
        return None
    ledgers = [database.follower.ledger for database in list(databases.values())]
    prefixes = tuple(ledger.entry_prefix + label.encode() + b":" for ledger in ledgers if ledger)

    def estimate(node: Any) -> float:
        cursor, keys = node.scan(0, count=KEY_SAMPLE)
        matches = sum(key.startswith(prefixes) for key in keys)
        return float(matches * node.dbsize() / len(keys) if cursor and matches else matches)

    def add_up() -> int | None:
        try:
            return round(sum(map(estimate, redis.primaries())))
        except ResponseError:
            return None

    try:
        return redis.breaker.call(add_up)
    except RedisUnavailable:
        return None
