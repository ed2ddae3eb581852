"""Backpressure, and the bounds on what a reader can make us hold."""

import gc
import sys
import threading
import tracemalloc
import weakref
from itertools import cycle, takewhile
from math import inf
from types import SimpleNamespace

import pytest

from django_cachecontract import scope, tenant
from django_cachecontract.backends.memory import Memory, memory
from django_cachecontract.context import next_sequence
from django_cachecontract.exceptions import ListTooLong
from django_cachecontract.reads import redis_tier
from tests.app.models.resilience import Spare
from tests.harness import wait_until
from tests.harness.crowds import (
    advance,
    commands,
    configure,
    drain,
    entry_keys,
    events,
    in_thread,
    read,
    rename,
    results,
    settle,
)
from tests.harness.factories import ShopFactory
from tests.load.shapes import SHAPES, spares

pytestmark = pytest.mark.stacks("postgres-redis")


def test_concurrent_loads_are_capped_for_each_contract(stack, spare, server_log, how):
    configure(stack, MAX_CONCURRENT_LOADS=2)
    settle()
    rows = spares(spare.shop, 6)
    server_log.restart()
    with server_log.loads_blocked():
        readers = [in_thread(read, row, "by_id", how) for row in rows]
        readers.append(in_thread(read, spare, "sturdy", how))
        wait_until(lambda: events()["throttled"] == 4 and server_log.loads >= 3)
        assert server_log.loads == 3
    assert results(readers) == ["old"] * 7
    assert server_log.loads == 7


def test_no_read_fails_for_want_of_a_permit(stack, spare, loader, how):
    configure(stack, MAX_CONCURRENT_LOADS=1, LOAD_WAIT=0.05)
    [other] = spares(spare.shop, 1)
    settle()
    gate = loader.hold_next()
    hung = in_thread(read, other)
    gate.reached()
    assert (read(spare, how=how), events()["throttled"]) == ("old", 1)
    gate.open()
    results([hung])


def test_a_value_over_max_bytes_is_returned_but_not_stored(stack, spare, loader, how):
    rename(spare, "x" * 200)
    assert [read(spare, "small", how) for _ in range(2)] == ["x" * 200] * 2
    assert (loader.count, events("small")["miss:too large"]) == (2, 2)
    assert entry_keys(stack.redis, "small") == []
    rename(spare)
    assert [read(spare, "small", how) for _ in range(2)] == ["new"] * 2
    assert loader.count == 3


def test_a_list_with_no_limit_is_refused_past_10000_rows(stack, spare):
    stack.raw_connection().execute(
        "INSERT INTO app_spare (shop_id, code, name, bin) "
        "SELECT %s, n, '', 5 FROM generate_series(0, 10000) n",
        [spare.shop_id],
    )
    with tenant(spare.shop), pytest.raises(ListTooLong, match="Set limit"):
        Spare.cached.in_bin.get(5)


def test_100000_random_keys_are_read_in_chunks_and_leave_a_bounded_trace(stack, spare, loader):
    configure(stack, PROCESS_MEMORY=2**21)
    settle()
    loader.queries.clear()
    with commands() as sent, tenant(spare.shop):
        found = Spare.cached.by_id.get_many([*range(-99_999, 0), spare.pk])
    assert list(found) == [spare.pk]
    assert loader.count == sent["fetch"] == sent["store"] == 200
    assert memory().size <= 2**21
    assert len(entry_keys(stack.redis)) <= 10_001 * 2  # Twice, if it outlasts negative_ttl.


def test_the_cap_on_negative_entries_lifts_after_negative_ttl(stack, spare, monkeypatch):
    monkeypatch.setattr(redis_tier, "MAX_SHARED_NEGATIVES", 5)
    with tenant(spare.shop):
        Spare.cached.by_id.get_many([*range(-20, 0), spare.pk])
        assert (len(entry_keys(stack.redis)), events()["negatives_capped"]) == (6, 15)
        advance(31)
        Spare.cached.by_id.get_many(range(-40, -20))
    assert len(entry_keys(stack.redis)) == 11


def test_every_key_expires_and_the_ledger_is_capped(stack, spare, loader):
    configure(stack, LEDGER_SIZE=30)
    client = stack.redis.client()

    def lifetimes():
        return {key: client.ttl(key) for key in client.keys("*")}

    stack.redis.flush()
    for n in range(20):  # With no drain before it.
        rename(spare, n)
    assert -1 not in lifetimes().values()
    read(spare)
    gate = loader.hold_next()
    reader = in_thread(read, spare, "sturdy")
    gate.reached()
    drain()
    assert len(lifetimes()) >= 4
    assert -1 not in lifetimes().values()
    gate.open()
    results([reader])
    for n in range(40):
        rename(spare, n)
    assert 0 < max(map(client.hlen, client.keys("*ledger"))) <= 30 + 30


def test_a_small_ledger_causes_misses_and_nothing_wrong(stack, spare):
    configure(stack, LEDGER_SIZE=10)
    rows, warm = spares(spare.shop, 10), stack.process()
    assert warm.call(read, spare) == "old"
    for row in [spare, *rows]:
        rename(row)
    assert warm.call(read, spare) == read(spare) == "new"


@pytest.mark.stacks("postgres-embedded")
def test_one_tenants_scan_leaves_the_others_in_memory(stack, spare, loader):
    configure(stack, PROCESS_MEMORY=300_000)
    quiet = [row for _ in range(4) for row in spares(ShopFactory(), 10)]
    scanned = spares(spare.shop, 2000)
    for row in quiet:
        read(row)
    with tenant(spare.shop):
        Spare.cached.by_id.get_many(scanned)
    assert 250_000 < memory().size <= 300_000
    loader.queries.clear()
    for row in [*quiet, scanned[-1]]:
        read(row)
    assert loader.count == 0
    read(scanned[0])
    assert events()["miss:evicted"] == 1


def test_among_many_small_tenants_the_idlest_lose_their_entries():
    held = Memory(2**20)
    entry = SimpleNamespace(size=1000, expires=inf)
    busy = held.put("busy", 0, entry)
    for name in range(2000):
        busy.used = next_sequence()
        for slot in range(3):
            held.put(name, slot, entry)
    assert held.size <= 2**20
    assert {"busy", 1999} <= held.partitions.keys() and 0 not in held.partitions
    assert len(held.partitions) < 300


def test_memory_can_be_surveyed_while_another_thread_hits_it():
    held, done = Memory(2**30), threading.Event()
    for slot in range(3):
        shelf = held.put("tenant", slot, SimpleNamespace(size=1000))

    def hit():
        for slot in takewhile(lambda _: not done.is_set(), cycle(range(3))):
            shelf.entries.get(slot)

    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    hitting = in_thread(hit)
    try:
        assert {len(list(held.entries())) for _ in range(100_000)} == {3}
    finally:
        done.set()
        sys.setswitchinterval(usual)
        results([hitting])


def test_an_ended_scope_keeps_no_entry_alive(stack, spare):
    memory().clear()
    read(spare)
    gc.disable()
    try:
        with scope(), tenant(spare.shop_id):
            Spare.cached.by_id.get(spare.pk)
        [ended] = [weakref.ref(entry.copy) for _, entry in memory().entries()]
        memory().clear()
        assert ended() is None
    finally:
        gc.enable()


@pytest.mark.stacks("postgres-embedded")
def test_an_entry_that_dwarfs_process_memory_evicts_nothing(stack, spare, loader):
    configure(stack, PROCESS_MEMORY=100_000)
    [huge] = spares(spare.shop, 1, name="x" * 200_000)
    for row in (spare, huge, spare):
        read(row)
    assert loader.count == 2


@pytest.mark.stacks("postgres-redis", "sqlite-embedded")
@pytest.mark.parametrize("shape", SHAPES)
def test_the_estimate_of_an_entry_is_never_below_what_it_holds(stack, spare, shape):
    reader, keys = SHAPES[shape](spare.shop)
    for _ in range(2 if stack.redis else 1):  # From the database, and then from Redis.
        memory().clear()
        gc.collect()
        tracemalloc.start()
        try:
            for key in keys:
                with scope(), tenant(spare.shop_id):
                    reader.get_many([key])
            gc.collect()
            estimate, before = memory().size, tracemalloc.get_traced_memory()[0]
            memory().clear()
            gc.collect()
            held = before - tracemalloc.get_traced_memory()[0]
        finally:
            tracemalloc.stop()
        # The LRU map is in Rust, where tracemalloc can't see its 80 bytes for each entry.
        held += 80 * len(keys)
        assert held <= estimate <= 2.5 * held
