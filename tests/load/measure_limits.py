"""The CPU times in docs/redis.md. On Linux: pytest -s tests/load/measure_limits.py"""

import os
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from django.db import connection

from django_cachecontract.backends.redis.ledger import new_owner
from django_cachecontract.freshness.database import open_database
from tests.app.models.notices import Notice
from tests.harness.crowds import configure, drain, entry_keys, read, settle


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
    follower = open_database("default")[0].follower
    ledger, meter = follower.ledger, Meter(redis=stack.redis.process.pid)

    def names(count):
        return [os.urandom(8) for _ in range(count)]

    for _ in range(40):
        position = ledger.deliver(b"", names(5000), []).position
    stack.forget()
    read(spare)
    [key] = entry_keys(stack.redis)
    for _ in range(5):
        start = position = ledger.catch_up(b"").position
        with meter.each_of(300, "A delivery of three names"):
            for _ in range(300):
                position = ledger.deliver(position, names(3), [new_owner()]).position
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
