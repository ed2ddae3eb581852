"""Hot entries are refreshed before their end, by one reader, while the others carry on."""

from statistics import mean

import pytest
from django.db import OperationalError

from django_cachecontract import clock, tenant
from django_cachecontract.backends.memory import memory
from django_cachecontract.reads import batch
from django_cachecontract.reads.entries import _random
from tests.app.models.resilience import Spare
from tests.harness import wait_until
from tests.harness.crowds import (
    advance,
    crowd,
    entry_keys,
    events,
    in_thread,
    read,
    results,
    settle,
)

pytestmark = pytest.mark.stacks("postgres-embedded")


def entries():
    return [entry for _, entry in memory().entries() if entry.label == "app.Spare.by_id"]


def approach_the_end():
    """Leave 20 of 3,600 seconds, which is within every entry's lead."""
    advance(entries()[0].expires - 20 - clock.now())


def test_one_reader_refreshes_early_and_nobody_waits(spare, loader, how):
    read(spare)
    advance(1800)
    read(spare, how=how)
    assert loader.count == 1
    approach_the_end()
    gate = loader.hold_next()
    refresher = in_thread(read, spare, "by_id", how)
    gate.reached()
    assert crowd(spare, 4, how=how) == ["old"] * 4
    gate.open()
    results([refresher])
    advance(60)
    read(spare, how=how)
    assert (loader.count, events()["miss:refreshed early"], events()["miss:expired"]) == (2, 1, 0)


def test_a_failed_early_refresh_fails_no_read_until_the_end(spare, loader, how):
    read(spare)
    approach_the_end()
    loader.error = OperationalError()
    assert read(spare, how=how) == "old"
    advance(21)
    with pytest.raises(OperationalError):
        read(spare, how=how)


def test_ends_are_spread_and_a_slower_load_is_refreshed_earlier(stack, spare, monkeypatch):
    rows = Spare.objects.bulk_create(Spare(shop=spare.shop, code=n) for n in range(300))
    leads = {}
    for seconds in (0, 100):
        stack.forget()
        _random.seed(1)
        monkeypatch.setattr(batch, "perf_counter", iter([0, seconds]).__next__)
        with tenant(spare.shop):
            Spare.cached.by_id.get_many(rows)
        left = [entry.expires - clock.now() for entry in entries()]
        assert min(left) < 3300 < 3500 < max(left) <= 3600
        leads[seconds] = mean(entry.expires - entry.refresh_at for entry in entries())
    assert leads[100] - leads[0] == pytest.approx(200, rel=0.2)


@pytest.mark.stacks("postgres-redis")
def test_four_processes_reach_an_entrys_end_with_one_load(stack, spare, server_log):
    first, *others = processes = [stack.process() for _ in range(4)]
    for process in processes:
        process.call(settle)
        process.call(read, spare)
        process.call(approach_the_end)
    stack.redis.client().expire(*entry_keys(stack.redis), 20)
    server_log.restart()
    with server_log.loads_blocked():
        first.start(read, spare)
        wait_until(lambda: server_log.loads)
        assert [process.call(read, spare) for process in others] == ["old"] * 3
    assert first.result() == "old"
    for process in processes:
        process.call(advance, 15)
        assert process.call(read, spare) == "old"
        process.call(advance, 60)
        assert process.call(read, spare) == "old"
    assert server_log.loads == 1
