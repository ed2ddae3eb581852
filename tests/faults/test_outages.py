"""Redis goes away, fills up or is flushed, and the database hardly notices."""

import threading

import pytest
import redis

from django_cachecontract import tallies
from django_cachecontract.backends.redis.breaker import Breaker, RedisUnavailable
from django_cachecontract.backends.redis.client import redis_client
from tests.app.models.resilience import Spare
from tests.harness import wait_until
from tests.harness.crowds import (
    advance,
    configure,
    drain,
    events,
    follows_redis,
    in_thread,
    read,
    rename,
    results,
    settle,
)

pytestmark = pytest.mark.stacks("postgres-redis")


def read_all(rows, times=1, how="sync"):
    return {read(row, how=how) for _ in range(times) for row in rows}


def test_the_breaker_probes_closes_by_itself_and_logs_each_change_once(caplog):
    breaker, calls = Breaker(lambda: None), []

    def refused():
        calls.append(None)
        raise redis.ConnectionError

    def attempts_within(seconds):
        advance(seconds)
        calls.clear()
        for _ in range(5):
            with pytest.raises(RedisUnavailable):
                breaker.call(refused)
        return len(calls)

    waits = [0, 0, 0.5, 0, 1, 2, 4, 4]
    assert [attempts_within(seconds) for seconds in waits] == [1, 0, 1, 0, 1, 1, 1, 1]
    advance(4)
    assert [breaker.call(str, n) for n in range(2)] == ["0", "1"]
    opened, closed = caplog.messages
    assert "breaker opened" in opened
    assert "breaker closed" in closed


@pytest.mark.parametrize("fate", ["kill", "pause"])
def test_200_reads_of_a_warm_key_need_no_load(stack, spare, server_log, fate, how):
    writer = stack.process(settings={"CACHECONTRACT": {}})
    writer.call(rename, spare, "old")
    drain()
    configure(stack, REDIS_TIMEOUT=0.25)
    settle()
    read(spare)
    getattr(stack.redis, fate)()
    server_log.restart()
    assert read_all([spare], 100, how) == {"old"}
    assert server_log.loads == 0
    writer.call(rename, spare)
    assert read_all([spare], 100, how) == {"new"}
    assert server_log.loads == 1
    assert redis_client().breaker.is_open


@pytest.mark.parametrize("data", ["current", "snapshot", "none"])
def test_the_return_of_redis_causes_no_storm(stack, spare, server_log, data, caplog):
    rows = Spare.objects.bulk_create(Spare(shop=spare.shop, code=n) for n in range(30))
    drain()
    other = stack.process()
    other.call(settle)
    assert read_all([spare, *rows]) == other.call(read_all, [spare, *rows]) == {"old"}
    stack.redis.save()
    rename(spare, "lost by a snapshot")
    if data == "current":
        stack.redis.save()
    stack.redis.kill()
    server_log.restart()
    rename(spare)
    assert read_all(rows) == other.call(read_all, rows) == {"old"}
    stack.redis.restart("none" if data == "none" else "snapshot")
    for call in (lambda function, *args: function(*args), other.call):
        call(advance, 5)
        assert call(read_all, rows) == {"old"}
        assert call(follows_redis)
        assert call(read, spare) == "new"
    assert server_log.loads == 1
    assert sum("breaker" in message for message in caplog.messages) == 2
    assert tallies.project.events["breaker_opened"] == 1


_stop, _traffic = threading.Event(), []


def start_traffic(rows):
    def visit():
        while not _stop.is_set():
            assert read_all(rows) == {"old"}

    _traffic.extend(in_thread(visit) for _ in range(4))


def reads_so_far():
    return sum(events()[outcome] for outcome in tallies.OUTCOMES)


def stop_traffic():
    _stop.set()
    results(_traffic)


def test_flushes_at_peak_fail_no_read_and_cost_at_most_a_load_per_key(stack, spare, server_log):
    rows = Spare.objects.bulk_create(Spare(shop=spare.shop, code=n) for n in range(40))
    processes = [stack.process() for _ in range(3)]
    for process in processes:
        process.call(settle)
    for process in processes:
        process.call(start_traffic, rows)

    def total():
        return sum(process.call(reads_so_far) for process in processes)

    for _ in range(5):
        goal = total() + 200
        stack.redis.flush()
        wait_until(lambda goal=goal: total() > goal)
    for process in processes:
        process.call(stop_traffic)
    unproven = sum(process.call(events)["bypass"] for process in processes)
    assert server_log.loads - unproven <= len(rows) * len(processes)
    assert server_log.loads < total() / 2


def test_a_full_redis_that_cant_evict_fails_nothing(stack, spare, loader):
    other = stack.process()
    assert other.call(read, spare) == "old"
    stack.redis.client().config_set("maxmemory", 1)
    second = Spare.objects.create(shop=spare.shop, code="second")
    rename(spare)
    assert read_all([spare, second], 20) == {"new", "old"}
    assert loader.count == 2
    other.call(advance, 301)
    assert other.call(read, spare) == "new"


def test_a_connection_that_redis_closed_is_replaced_without_an_outage(stack, spare):
    read(spare)
    stack.redis.client().client_kill_filter(_type="normal")
    stack.redis.client().script_flush()
    assert read(spare) == "old"
    assert tallies.project.events["redis_error"] == 0
