"""Many readers, one load: within a process by flights, and between processes by leases."""

import asyncio
import time

import pytest
from django.db import OperationalError, transaction

from django_cachecontract import clock, scope, tenant
from django_cachecontract.freshness.database import open_database
from tests.app.models.resilience import Spare
from tests.harness import wait_until
from tests.harness.crowds import (
    advance,
    commands,
    configure,
    crowd,
    entry_keys,
    events,
    finish_crowd,
    in_thread,
    lease_keys,
    read,
    rename,
    request,
    results,
    settle,
    start_crowd,
    waiters,
)

pytestmark = pytest.mark.stacks("postgres-redis")
both_modes = pytest.mark.stacks("postgres-redis", "postgres-embedded")


def read_many(shop_id, keys):
    with scope(), tenant(shop_id):
        return list(Spare.cached.by_id.get_many(keys))


def test_32_readers_in_4_processes_cause_one_load(stack, spare, server_log):
    processes = [stack.process() for _ in range(4)]
    for process in processes:
        process.call(settle)
    for how, name in [("sync", "old"), ("async", "newer"), ("sync", "newest")]:
        if name != "old":
            rename(spare, name)
        server_log.restart()
        with server_log.loads_blocked():
            for process in processes:
                process.start(start_crowd, spare, 8, "by_id", how)
            for process in processes:
                process.result()
        assert [process.call(finish_crowd) for process in processes] == [[name] * 8] * 4
        assert server_log.loads == 1
    assert lease_keys(stack.redis) == []


@both_modes
def test_threads_and_coroutines_share_a_flight(spare, loader):
    gate = loader.hold_next()
    with waiters() as wait_for:
        groups = [in_thread(crowd, spare, 4, "by_id", how) for how in ("sync", "async")]
        wait_for(7)
    gate.open()
    assert results(groups) == [["old"] * 4] * 2
    assert (loader.count, events()["coalesced"]) == (1, 7)


def test_an_uncontended_miss_is_one_fetch_one_query_and_one_store(spare, loader, how):
    with commands() as sent:
        assert read(spare, how=how) == "old"
    assert (sent, loader.count) == ({"fetch": 1, "store": 1}, 1)


@both_modes
def test_waiters_reject_a_load_that_began_before_a_write_and_then_share_one(spare, loader, how):
    first, second = loader.hold_next(), loader.hold_next()
    pilot = in_thread(read, spare)
    first.reached()
    rename(spare)
    with waiters() as wait_for:
        others = in_thread(crowd, spare, 4, "by_id", how)
        wait_for(4)
        first.open()
        wait_for(7)
    # However fast the row changes, they don't queue: this load began after their reads did.
    second.reached()
    rename(spare, "newer")
    second.open()
    assert results([pilot, others]) == ["old", ["new"] * 4]
    assert loader.count == 2
    assert read(spare) == "newer"


@both_modes
def test_a_writer_neither_takes_nor_feeds_a_flight(spare, loader):
    gate = loader.hold_next()
    pilot = in_thread(read, spare)
    gate.reached()
    with transaction.atomic():
        rename(spare, "uncommitted")
        assert read(spare) == "uncommitted"
        gate.open()
        assert results([pilot, in_thread(read, spare)]) == ["old", "old"]


@pytest.mark.parametrize("error", [OperationalError(), KeyboardInterrupt()], ids=repr)
def test_a_failed_load_is_not_cached_and_one_waiter_takes_over(stack, spare, loader, error):
    gate = loader.hold_next()
    pilot = in_thread(read, spare)
    gate.reached()
    with waiters() as wait_for:
        others = in_thread(crowd, spare, 4)
        wait_for(4)
    gate.fail(error)
    assert results([others]) == [["old"] * 4]
    assert pilot.exception() is error
    assert (loader.count, lease_keys(stack.redis), events()["wait_timeouts"]) == (2, [], 0)


@both_modes
def test_a_hung_thread_delays_others_only_until_its_flight_is_overdue(stack, spare, loader, how):
    gate = loader.hold_next()
    pilot = in_thread(read, spare)
    gate.reached()
    advance(46)
    for key in lease_keys(stack.redis) if stack.redis else ():
        stack.redis.client().delete(key)
    assert crowd(spare, 4, how=how) == ["old"] * 4
    assert loader.count == 2
    gate.open()
    assert results([pilot]) == ["old"]


@pytest.mark.parametrize("fate", ["kill", "pause"])
def test_a_holder_that_dies_or_hangs_is_replaced(stack, spare, server_log, fate):
    configure(stack, LOAD_WAIT=0.5)
    holder = stack.process()
    holder.call(settle)
    with server_log.loads_blocked():
        holder.start(read, spare)
        wait_until(lambda: server_log.loads)
        getattr(holder, fate)()
    assert read(spare) == "old"
    assert (server_log.loads, len(entry_keys(stack.redis))) == (2, 1)


def test_only_its_owner_releases_a_lease(stack, spare, loader):
    gate = loader.hold_next()
    slow = in_thread(read, spare)
    gate.reached()
    [lease] = lease_keys(stack.redis)
    assert 0 < stack.redis.client().pttl(lease) <= 30_001
    stack.redis.client().set(lease, 7, ex=60)  # It has expired, and somebody else has taken it.
    gate.open()
    results([slow])
    assert stack.redis.client().get(lease) == b"7"


@pytest.fixture
def foreign_lease(stack, spare):
    """The key of a lease that nobody will release, on a row that isn't cached."""
    read(spare)
    [key] = entry_keys(stack.redis)
    rename(spare)
    lease = open_database("default")[0].follower.ledger.slot_prefix + key[-32:]
    stack.redis.client().set(lease, 7, ex=3600)
    return lease


def test_the_wait_for_a_lease_is_bounded(spare, foreign_lease, monkeypatch, how):
    slept, real_now = [], clock.now
    monkeypatch.setattr(clock, "sleep", lambda seconds: slept.append(seconds * 100))
    monkeypatch.setattr(clock, "now", lambda: real_now() + sum(slept))
    monkeypatch.setattr("django_cachecontract.freshness.ledger_follower.MAX_CLOCK_JUMP", 3600)
    assert read(spare, how=how) == "new"
    assert 0 < sum(slept) <= 2 * 30
    assert (events()["lease_waits"], events()["wait_timeouts"]) == (1, 1)


def test_nobody_queues_behind_holders_that_store_nothing(stack, spare, foreign_lease, monkeypatch):
    polls = []

    def next_holder(seconds):
        polls.append(seconds)
        stack.redis.client().incr(foreign_lease)

    monkeypatch.setattr(clock, "sleep", next_holder)
    assert read(spare) == "new"
    assert (len(polls), events()["wait_timeouts"]) == (2, 0)


@pytest.mark.parametrize("cancelled", [0, 1], ids=["holder", "waiter"])
def test_a_cancelled_coroutine_harms_no_one(stack, spare, loader, cancelled):
    gate = loader.hold_next()

    async def scene(wait_for):
        tasks = [asyncio.create_task(request(spare))]
        await asyncio.to_thread(gate.reached)
        tasks += [asyncio.create_task(request(spare)) for _ in range(3)]
        await asyncio.to_thread(wait_for, 3)
        victim = tasks.pop(cancelled)
        victim.cancel()
        await asyncio.sleep(0)
        gate.open()
        with pytest.raises(asyncio.CancelledError):
            await victim
        return await asyncio.gather(*tasks)

    with waiters() as wait_for:
        assert asyncio.run(scene(wait_for)) == ["old"] * 3
    assert (loader.count, lease_keys(stack.redis)) == (1, [])


def test_overlapping_batches_in_opposite_orders_dont_deadlock(stack, spare, server_log):
    rows = Spare.objects.bulk_create(Spare(shop=spare.shop, code=n) for n in range(1200))
    keys = [row.pk for row in rows]
    orders = [keys, keys[::-1], keys[::2] + keys[1::2]]
    processes = [stack.process() for _ in orders]
    for process in processes:
        process.call(settle)
    with server_log.loads_blocked():
        for process, order in zip(processes, orders, strict=True):
            process.start(read_many, spare.shop_id, order)
        threads = [in_thread(read_many, spare.shop_id, order) for order in orders]
        wait_until(lambda: server_log.loads >= 2)
    assert [process.result() for process in processes] == results(threads) == orders
    counted = [events(), *(process.call(events) for process in processes)]
    assert sum(each["loaded_keys"] for each in counted) == len(keys)
    assert sum(each["wait_timeouts"] for each in counted) == 0


def test_a_loader_that_reads_its_own_contract_never_waits_for_itself(stack, spare, monkeypatch):
    configure(stack, MAX_CONCURRENT_LOADS=1, LOAD_WAIT=1)
    chain = [spare]
    for n in range(3):
        chain.append(Spare.objects.create(shop=spare.shop, code=n, bin=chain[-1].pk))
    with tenant(spare.shop):
        found = Spare.cached.depth.get_many(row.pk for row in reversed(chain))
    assert list(found.values()) == [3, 2, 1, 0]
    assert [events("depth")[name] for name in ("throttled", "lease_waits")] == [0, 0]


def test_a_value_that_this_release_cant_unpickle_is_loaded(stack, spare, monkeypatch):
    with tenant(spare.shop):
        with monkeypatch.context() as other_release:
            other_release.setattr(time, "gone", type("gone", (), {"__module__": "time"}), False)
            compute = "django_cachecontract.reads.computed.ValueSource.compute"
            other_release.setattr(compute, lambda *args: time.gone())
            Spare.cached.name.get(spare.pk)
        stack.forget()
        assert Spare.cached.name.get(spare.pk) == "old"
    assert events("name")["undecodable"] == 1


def test_a_waiter_rejects_what_was_computed_from_an_older_scopes_cached_values(
    stack, spare, loader
):
    def label(bin):
        with scope(), tenant(spare.shop_id):
            return Spare.cached.label.get(bin)

    configure(stack, MAX_CONCURRENT_LOADS=1)
    read(spare)
    gate = loader.hold_next()
    in_the_way = in_thread(label, 1)
    gate.reached()
    pilot = in_thread(label, 0)
    wait_until(lambda: events("label")["throttled"])
    stack.process().call(rename, spare)
    with waiters() as wait_for:
        later = in_thread(label, 0)
        wait_for(1)
    gate.open()
    assert results([in_the_way, pilot, later]) == [[], ["old"], ["new"]]
