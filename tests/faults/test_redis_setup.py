"""However Redis is set up or fails, reads and writes go on. Only a time limit gets through."""

import signal
import threading
from unittest import mock

import pytest
import redis
from celery.exceptions import SoftTimeLimitExceeded
from django.conf import settings
from django.test import override_settings
from django_redis.pool import ConnectionFactory
from redis.credentials import CredentialProvider

from django_cachecontract import tallies
from django_cachecontract.backends.memory import memory
from django_cachecontract.backends.redis import aliases
from django_cachecontract.backends.redis.breaker import RedisUnavailable
from django_cachecontract.backends.redis.client import Script, redis_client
from django_cachecontract.freshness.database import open_database
from django_cachecontract.operations import checks
from tests.faults.test_topologies import check_sharing, cluster  # noqa: F401
from tests.harness import wait_until
from tests.harness.crowds import (
    advance,
    configure,
    follows_redis,
    in_thread,
    read,
    rename,
    results,
    settle,
)
from tests.harness.interrupts import SoftTimeLimit, Timeout, at_every_line

pytestmark = pytest.mark.stacks("sqlite-redis")
ADD = Script(b"return redis.call('INCR', KEYS[1])")


class ExpiredCredentials(CredentialProvider):
    def get_credentials(self):
        raise LookupError("The token has expired.")


class ClusterFactory(ConnectionFactory):
    def connect(self, url):
        return redis.RedisCluster.from_url(url)


def use(stack, **changes):
    alias = settings.CACHECONTRACT.get("CACHE", "default")
    caches = settings.CACHES | {alias: settings.CACHES[alias] | changes}
    stack.enter_context(override_settings(CACHES=caches))


def check_reads_and_writes(spare, rounds=2):
    """Each round comes after the breaker's pause, so it probes."""
    for name in map(str, range(rounds)):
        rename(spare, name)
        assert read(spare) == read(spare, how="async") == name
        advance(5)


MISTAKES = {
    "credentials": {"CONNECTION_POOL_KWARGS": {"credential_provider": ExpiredCredentials()}},
    "an unknown option": {"CONNECTION_POOL_KWARGS": {"nonsense": 1}},
    "a client class": {"CLIENT_CLASS": "no.such.Class"},
    "a factory": {"CONNECTION_FACTORY": "no.such.Class"},
}


@pytest.mark.parametrize("mistake", [*MISTAKES, "a URL"])
def test_a_mistake_in_the_alias_is_an_outage(stack, spare, mistake, caplog):
    stack.enter_context(mock.patch.dict(ConnectionFactory._pools, clear=True))
    use(stack, **{"OPTIONS": MISTAKES[mistake]} if mistake in MISTAKES else {"LOCATION": "?"})
    check_reads_and_writes(spare)
    assert redis_client().breaker.is_open
    assert caplog.text.count("the breaker") == 1


def test_djangos_own_backend_uses_its_redis(stack, spare):
    use(stack, BACKEND="django.core.cache.backends.redis.RedisCache", KEY_PREFIX="site")
    use(stack, OPTIONS={"db": 3}, LOCATION=stack.redis.url.removesuffix("/0"))
    check_sharing(stack.process(), spare, "new")
    with redis.Redis(stack.redis.host, stack.redis.port, db=3) as client:
        assert client.keys("site:cc:*.by_id:*")


def test_no_cache_means_embedded_mode_and_the_checks_still_run(stack, spare):
    configure(stack, CACHE=None, EDGE={"BACKEND": "any"})
    stack.redis.flush()
    with mock.patch.object(checks, "_scheduled_tasks", set):
        assert any("purge_edge" in each.msg for each in checks.check_beat_schedule())
    assert checks.check_eviction_policy() == checks.check_cluster() == []
    configure(stack, EDGE={})
    check_reads_and_writes(spare)
    assert stack.redis.client().keys() == []


def test_a_cluster_url_with_no_port_means_the_usual_one(stack):
    use(stack, LOCATION=["redis://one.invalid", "redis://two.invalid:7000"])
    with mock.patch.object(redis.RedisCluster, "__init__", return_value=None) as made:
        with mock.patch.object(redis.RedisCluster, "__del__", lambda self: None):
            aliases.connect_to_cluster("default")
    nodes = made.call_args.kwargs["startup_nodes"]
    assert [node.name for node in nodes] == ["one.invalid:6379", "two.invalid:7000"]


def test_a_cluster_that_isnt_declared_is_named_and_doesnt_flap(stack, spare, cluster, caplog):  # noqa: F811
    assert checks.check_cluster() == []
    configure(stack, REDIS_CLUSTER=False)
    factory = {"CONNECTION_FACTORY": f"{__name__}.ClusterFactory"}
    for node, options in [*((node, {}) for node in cluster.nodes), (cluster.nodes[0], factory)]:
        use(stack, LOCATION=node.url, OPTIONS=options)
        caplog.clear()
        check_reads_and_writes(spare, rounds=4)
        assert caplog.text.count("the breaker") == caplog.text.count("REDIS_CLUSTER") == 1
        assert ["REDIS_CLUSTER" in error.hint for error in checks.check_cluster()] == [True]

    configure(stack, REDIS_CLUSTER=True)
    check_sharing(stack.process(), spare, "through the factory")


def test_a_cluster_is_used_again_after_every_node_has_hung(stack, spare, cluster):  # noqa: F811
    settle()
    assert [redis_client().run_once(ADD, [key], []) for key in "abcabc"] == [1, 1, 1, 2, 2, 2]
    configure(stack, REDIS_TIMEOUT=0.2)
    settle()
    for node in cluster.nodes:
        node.pause()
    for key in "abc":  # One on each node, as threads that were under way would meet them.
        redis_client().breaker.close()
        with pytest.raises(RedisUnavailable):
            redis_client().ask(b"GET", key)
    check_reads_and_writes(spare)
    assert not follows_redis()
    for node in cluster.nodes:
        node.resume()
    cluster.wait_until_whole()
    wait_until(lambda: advance(5) or (read(spare) and follows_redis()), "the breaker to close")


def test_a_script_that_must_run_once_says_whether_it_may_have(stack):
    configure(stack, REDIS_TIMEOUT=1)
    client, server = redis_client(), stack.redis.client()

    def may_have_run():
        with pytest.raises(RedisUnavailable) as caught:
            client.run_once(ADD, ["count"], [])
        client.breaker.close()
        return caught.value.may_have_run

    assert client.run_once(ADD, ["count"], []) == 1
    server.client_kill_filter(_type="normal")
    assert client.run_once(ADD, ["count"], []) == 2
    stack.redis.pause()
    assert may_have_run()
    stack.redis.resume()
    wait_until(lambda: server.get("count") == b"3")
    server.config_set("maxmemory", 1)
    assert not may_have_run()
    assert server.get("count") == b"3"
    stack.redis.kill()
    assert not may_have_run()


@pytest.mark.parametrize("error", [SoftTimeLimitExceeded, TimeoutError, KeyboardInterrupt])
def test_a_time_limit_gets_through_a_wait_for_redis(stack, spare, error):
    def stop(*args):
        raise error("Time is up.")

    configure(stack, REDIS_TIMEOUT=30)
    settle()
    stack.callback(signal.signal, signal.SIGUSR2, signal.signal(signal.SIGUSR2, stop))
    stack.redis.pause()
    alarm = threading.Timer(0.3, signal.pthread_kill, [threading.get_ident(), signal.SIGUSR2])
    with pytest.raises(error, match="Time is up") as caught:
        alarm.start()
        redis_client().ask(b"PING")
    assert not redis_client().breaker.is_open

    stack.redis.kill()
    try:
        raise caught.value
    except error:  # A task that records its own time-out, while Redis is down.
        check_reads_and_writes(spare)


@pytest.mark.parametrize("error", [SoftTimeLimit, Timeout])
def test_a_time_limit_at_any_line_gets_through_and_breaks_nothing(stack, spare, error):
    ours = ("backends/redis/", "freshness/follower", "freshness/ledger_", "freshness/inval")
    settle()
    follower, names = open_database("default")[0].follower, map(str, range(10**6))

    def is_free(lock):
        return lock.acquire(blocking=False) and not lock.release()

    for interruption in at_every_line(error, within=(*ours, "freshness/drain", "reads/codec")):
        rename(spare, name := next(names))
        with interruption:
            read(spare), read(spare), memory().clear(), read(spare)
            follower.deliver([b"anything"], [])
            follower.leave()
            read(spare)
        assert interruption.escaped == bool(interruption.place), interruption
        locks = [lock for lock in vars(follower).values() if hasattr(lock, "acquire")]
        assert results([in_thread(lambda: all(map(is_free, locks)))]) == [True], interruption  # noqa: B023
        assert read(spare) == name, interruption
        assert follows_redis(), interruption
        for lease in stack.redis.client().keys("*}:" + "[0-9a-f]" * 32):
            stack.redis.client().delete(lease)  # It would expire, after the next round's wait.
    assert tallies.project.events["redis_error"] == 0
