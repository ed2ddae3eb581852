"""The CPU times in docs/redis.md. On Linux: pytest -s tests/load/measure_limits.py"""

import asyncio
import os
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import redis.asyncio
from django.core.cache import cache
from django.db import connection

from django_cachecontract import scope, tenant
from django_cachecontract.backends.redis.client import redis_client
from django_cachecontract.backends.redis.ledger import WORD, new_holder
from django_cachecontract.freshness.database import open_database
from tests.app.models.notices import Notice
from tests.app.models.resilience import Spare
from tests.harness.crowds import configure, drain, entry_keys, read, rename, settle


def cpu_seconds(pid):
    return int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) / 1e9


class Meter:
    def __init__(self, **pids):
        self.pids, self.spent = pids, {}

    def now(self):
        servers = {name: cpu_seconds(pid) for name, pid in self.pids.items()}
        return servers | {"python": time.process_time()}

    @contextmanager
    def each_of(self, count, what):
        before = self.now()
        yield
        for name, after in self.now().items():
            spent = self.spent.setdefault(what, {}).setdefault(name, [])
            spent.append((after - before[name]) / count * 1e6)

    def report(self):
        for what, spent in self.spent.items():
            medians = (f"{name} {sorted(all)[len(all) // 2]:.1f}" for name, all in spent.items())
            print(f"\n{what}, in microseconds: {', '.join(medians)}", end="")


@pytest.mark.stacks("postgres-redis")
def test_the_ledger(stack, spare):
    read(spare)
    ledger, meter = (
        open_database("default")[0].follower.ledger,
        Meter(redis=stack.redis.process.pid),
    )

    def keys(count):
        return [os.urandom(8) for _ in range(count)]

    for _ in range(60):
        position = ledger.deliver(b"", keys(5000), []).position
    stack.forget()
    read(spare)
    [key] = entry_keys(stack.redis)
    ledger = open_database("default")[0].follower.ledger
    for _ in range(5):
        start = position = ledger.catch_up().position
        with meter.each_of(300, "A delivery of three keys"):
            for _ in range(300):
                position = ledger.deliver(position, keys(3), [new_holder()]).position
        with meter.each_of(300, "A freshness check"):
            for _ in range(300):
                ledger.catch_up(position)
        with meter.each_of(300, "A fetch"):
            for _ in range(300):
                ledger.fetch(position, [key], 1, 1, 0)
        with meter.each_of(300 * 20, "Hearing of a write"):
            for _ in range(20):
                ledger.catch_up(start)
    meter.report()


@pytest.mark.stacks("sqlite-redis")
def test_the_first_request_after_other_writes(stack, spare):
    """Twenty warm rows, of which one has changed, beside hand-written code."""
    others = Spare.objects.bulk_create(Spare(shop=spare.shop, code=n) for n in range(19))
    pks, writer = [row.pk for row in (spare, *others)], stack.process()

    def ours():
        with scope(), tenant(spare.shop_id):
            return [Spare.cached.by_id.get(pk) for pk in pks]

    def hand_written():
        return [cache.get_or_set(pk, lambda pk=pk: Spare.objects.get(pk=pk)) for pk in pks]

    settle(), ours(), hand_written()
    ledger, meter = (
        open_database("default")[0].follower.ledger,
        Meter(redis=stack.redis.process.pid),
    )
    for words in [0, 5_000, 15_000, 30_000, 180_000] * 5:
        for _ in range(words // 5_000):
            ledger.deliver(b"", [os.urandom(5_000 * WORD)], [])
        writer.call(rename, spare), writer.call(drain), cache.delete(spare.pk)
        for request in (ours, hand_written):
            with meter.each_of(1, f"{words} words behind, {request.__name__}"):
                request()
    meter.report()


@pytest.mark.stacks("sqlite-redis")
def test_the_short_cuts(stack, spare):
    """What each saves, beside the plain way."""
    settle(), read(spare)
    follower, client = open_database("default")[0].follower, redis_client()
    meter, command = Meter(), (b"HGET", b"none", b"head")

    async def on_the_loop():
        async with redis.asyncio.Redis.from_url(stack.redis.url) as plain:
            for _ in range(5):
                with meter.each_of(200, "An awaited round trip, held"):
                    for _ in range(200):
                        await client.try_on_loop([command])
                with meter.each_of(200, "An awaited round trip, by redis.asyncio"):
                    for _ in range(200):
                        await plain.hget("none", "head")

    def without_a_quiet_spell():
        follower._quiet_until = 0
        read(spare)

    ways = {
        "A round trip, held": lambda: client.ask(*command),
        "A round trip, by redis-py's client and pool": lambda: client.client.hget("none", "head"),
        "A warm row": lambda: read(spare),
        "A warm row, with no quiet spell": without_a_quiet_spell,
    }
    for what, way in [*ways.items()] * 5:
        with meter.each_of(200, what):
            for _ in range(200):
                way()
    asyncio.run(on_the_loop())
    meter.report()


@pytest.mark.stacks("postgres-redis", "postgres-embedded")
def test_the_outbox(stack, spare):
    configure(stack, OUTBOX_RETENTION=0.001 if stack.redis else 600)
    notice, writer = Notice.objects.create(), stack.process()
    settle()
    meter = Meter(postgres=connection.connection.info.backend_pid)
    for _ in range(3):
        drain()
        read(spare)
        if not stack.redis:
            with meter.each_of(300, "A freshness check"):
                for _ in range(300):
                    read(spare)
        writer.call(write, notice.pk, 1000)
        what = "Draining and pruning a write" if stack.redis else "Hearing of a write"
        with meter.each_of(1000, what):
            (drain(), drain()) if stack.redis else read(spare)
    meter.report()


def write(pk, count):
    """With no tidying by the writer, so that it is all measured."""
    from django_cachecontract.freshness.database import Database

    Database.has_chores = False
    for n in range(count):
        Notice.objects.filter(pk=pk).update(text=n)
