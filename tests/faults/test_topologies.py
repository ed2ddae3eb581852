"""Sentinel, Cluster, TLS and an ACL user, each with the settings that the manual gives."""

import re
import threading
from contextlib import contextmanager
from io import StringIO
from itertools import count

import pytest
from django.conf import settings
from django.core.management import call_command
from django.test import override_settings

from django_cachecontract import tallies, tenant
from django_cachecontract.monitoring.probes import keys_in_redis
from django_cachecontract.operations.checks import check_eviction_policy
from tests.app.models.resilience import Spare
from tests.harness import ROOT, Redis, wait_until
from tests.harness.crowds import (
    advance,
    configure,
    drain,
    events,
    finish_crowd,
    follows_redis,
    in_thread,
    read,
    rename,
    results,
    settle,
    start_crowd,
)
from tests.harness.topologies import (
    Cluster,
    SecureRedis,
    Sentinel,
    address,
    documented,
    use_documented,
)

pytestmark = pytest.mark.stacks("postgres-redis")


def read_after_restart(spare):
    """The name, and whether Redis had it."""
    with override_settings(CACHES=settings.CACHES):
        settle()
        return read(spare), events()["redis"] == 1


def check_sharing(other, spare, name):
    """Invalidations and entries both reach another process."""
    settle(), other.call(settle), other.call(read, spare)
    rename(spare, name)
    assert other.call(read, spare, "by_id", "async") == name
    assert read_after_restart(spare) == (name, True)


@contextmanager
def traffic(shop):
    """Writes and reads in another thread. Leaving the block raises whatever they did."""
    row, stop = Spare.objects.create(shop=shop, code="traffic"), threading.Event()

    def run():
        for n in count():
            rename(row, n)
            assert read(row) == read(row, how="async") == str(n)
            if stop.wait(0.02):
                return

    running = in_thread(run)
    try:
        yield
    finally:
        stop.set()
        results([running])


def test_one_server(stack, spare):
    use_documented(stack, "One server", {"cache.example.com:6379": address(stack.redis)})
    check_sharing(stack.process(), spare, "new")


def test_sentinel_fails_over_to_a_replica_that_missed_writes(stack, spare):
    primary = stack.enter_context(Redis("--repl-diskless-sync-delay", "0"))
    replica = stack.enter_context(Redis("--replicaof", primary.host, primary.port))
    wait_until(lambda: replica.client().info()["master_link_status"] == "up")
    stopped, sentinel = (stack.enter_context(Sentinel(primary)) for _ in range(2))
    stopped.kill()
    hosts = {
        f'"sentinel-{n}.example.com", 26379': f'"{server.host}", {server.port}'
        for n, server in enumerate([stopped, sentinel], 1)
    }
    use_documented(stack, "Sentinel", hosts)
    other = stack.process()
    check_sharing(other, spare, "replicated")
    wait_until(lambda: "+slave" in sentinel.log)
    [key] = primary.client().keys("*.by_id:*")
    wait_until(lambda: replica.client().get(key) == primary.client().get(key))

    replica.client().config_set("masterauth", "wrong")  # So that the link stays down.
    replica.client().client_kill_filter(_type="master")
    rename(spare, "unreplicated")
    with traffic(spare.shop):
        primary.kill()
        assert read(spare) == "unreplicated"
        wait_until(lambda: sentinel.primary_port() == replica.port, "the failover", interval=0.1)
        assert b"unreplicated" not in replica.client().get(key)
        # One process slept through it all, and one is new.
        assert other.call(read, spare) == stack.process().call(read, spare) == "unreplicated"
    advance(5), other.call(advance, 5)
    check_sharing(other, spare, "afterwards")


@pytest.fixture
def cluster(stack, spare):
    cluster = stack.enter_context(Cluster()).start()
    hosts = {f"node-{n + 1}.example.com:6379": address(cluster.nodes[n]) for n in range(2)}
    use_documented(stack, "Cluster", hosts)
    return cluster


def test_a_cluster_spreads_entries_shares_leases_and_moves_slots(stack, spare, server_log, cluster):
    other = stack.process()
    check_sharing(other, spare, "new")
    rows = Spare.objects.bulk_create(Spare(shop=spare.shop, code=n) for n in range(60))
    with tenant(spare.shop):
        Spare.cached.sturdy.get_many(rows)
    assert all(node.ask("KEYS", "*.sturdy:*") for node in cluster.nodes)

    rename(spare, "contended")
    server_log.restart()
    with server_log.loads_blocked():
        holder = in_thread(read, spare)
        wait_until(lambda: server_log.loads)
        other.call(start_crowd, spare, 4, "by_id", "sync")
        wait_until(lambda: other.call(events)["lease_waits"])
    assert {*results([holder]), *other.call(finish_crowd)} == {"contended"}
    assert server_log.loads == 1

    names = map(str, count())

    def write_and_read():
        rename(spare, name := next(names))
        assert read(spare) == name
        other.call(advance, 301)
        assert other.call(read, spare) == name

    for pattern in ("*:ledger", "*.by_id:*"):
        [key] = cluster.holder_of(pattern).ask("KEYS", pattern)
        target = cluster.move_slot(key, write_and_read)
        advance(5)
        check_sharing(other, spare, pattern)
        assert cluster.holder_of(key) is target


def test_a_cluster_loses_a_node(stack, spare, cluster):
    other = stack.process()
    rows = Spare.objects.bulk_create(Spare(shop=spare.shop, code=n) for n in range(12))
    check_sharing(other, spare, "new")
    ledger_node = cluster.holder_of("*:ledger")
    for node in (cluster.nodes[cluster.nodes.index(ledger_node) - 1], ledger_node):
        name = f"without {node.port}"
        with traffic(spare.shop):
            node.kill()
            Spare.objects.exclude(code="traffic").update(name=name)
            other.call(advance, 301)
            assert {read(row) for row in rows} == {other.call(read, row) for row in rows} == {name}
            node.start()
            cluster.wait_until_whole()
        Spare.objects.filter(code="traffic").delete()
        advance(5), other.call(advance, 5)
        check_sharing(other, spare, f"with {node.port}")


def test_the_deployment_check_asks_every_node_of_a_cluster(cluster):
    for node in cluster.nodes:
        node.ask("CONFIG", "SET", "maxmemory", "100mb", "maxmemory-policy", "volatile-lru")
    assert check_eviction_policy() == []
    for node in cluster.nodes:
        node.ask("CONFIG", "SET", "maxmemory-policy", "noeviction")
        assert ["noeviction" in warning.msg for warning in check_eviction_policy()] == [True]
        node.ask("CONFIG", "SET", "maxmemory-policy", "volatile-lru")


def test_tls(stack, spare, caplog):
    server = stack.enter_context(SecureRedis())
    host = {"cache.example.com:6379": address(server)}
    use_documented(stack, "TLS", host | {"/etc/ssl/redis-ca.pem": server.certificate})
    check_sharing(stack.process(), spare, "new")

    stranger = stack.enter_context(SecureRedis())
    untrusted = {"cache.example.com:6379": address(stranger)}
    use_documented(stack, "TLS", untrusted | {"/etc/ssl/redis-ca.pem": server.certificate})
    assert (read(spare), follows_redis()) == ("new", False)
    assert "CERTIFICATE_VERIFY_FAILED" in caplog.text


def use_acl_user(stack, servers):
    for server in servers:
        server.client().execute_command(*documented("ACL").split())
    alias = settings.CACHECONTRACT.get("CACHE", "default")
    urls = [f"redis://cachecontract:secret@{address(server)}" for server in servers]
    caches = settings.CACHES | {alias: settings.CACHES[alias] | {"LOCATION": urls}}
    stack.enter_context(override_settings(CACHES=caches))


@pytest.mark.parametrize("clustered", [False, True])
def test_the_acl_user_is_refused_nothing(request, stack, spare, clustered):
    servers = request.getfixturevalue("cluster").nodes if clustered else [stack.redis]
    configure(stack, LEDGER_SIZE=50)
    use_acl_user(stack, servers)
    check_sharing(stack.process(), spare, "new")
    for verb in (
        "drain",
        "status",
        "warm app.Spare.by_id",
        "audit app.Spare.by_id --wait 0",
        f"erase app.Spare {spare.pk}",
    ):
        call_command("cachecontract", *verb.split(), stdout=StringIO(), stderr=StringIO())
    assert keys_in_redis("app.Spare.by_id") is not None
    assert tallies.project.events["redis_error"] == 0
    refused = {entry["object"] for server in servers for entry in server.client().acl_log()}
    # redis-py introduces itself, and ignores a refusal. Redis 6 logs that as "client".
    assert refused <= {"client|setinfo", "client"}


def test_the_acl_names_the_commands_of_rarer_paths_too():
    package = ROOT / "django_cachecontract"
    script = "".join(path.read_text() for path in package.rglob("*.lua"))
    used = re.findall(r"(?:redis\.p?call|in_chunks)\('(\w+)'", script)
    used += re.findall(r'\("([A-Z]+)", ', (package / "operations/refreshing.py").read_text())
    assert len(used) > 20
    assert {f"+{command.lower()}" for command in used} <= set(documented("ACL").split())


@pytest.mark.parametrize("kind", ["a replica", "shards", "a socket"])
def test_only_the_aliass_first_server_is_used(stack, spare, kind):
    first, second = stack.enter_context(Redis("--unixsocket", "socket")), stack.redis
    second.flush()
    alias = settings.CACHES["default"] | {"LOCATION": [first.url, second.url], "KEY_PREFIX": "ours"}
    if kind == "shards":
        alias["OPTIONS"] = {"CLIENT_CLASS": "django_redis.client.ShardClient"}
    elif kind == "a socket":
        alias["LOCATION"] = f"unix://{first.directory}/socket"
    stack.enter_context(override_settings(CACHES={"default": alias}))
    check_sharing(stack.process(), spare, "new")
    assert {key[:8] for key in first.client().keys("*")} == {b"ours:cc:"}
    assert second.client().keys() == []


def test_a_region_with_a_redis_of_its_own_sees_a_write_once_it_drains(stack, spare):
    alias = settings.CACHES["default"] | {"LOCATION": stack.enter_context(Redis()).url}
    distant = stack.process(settings={"CACHES": {"default": alias}})
    distant.call(settle)
    assert distant.call(read, spare) == "old"
    rename(spare)
    distant.call(drain)
    assert distant.call(read, spare) == "new"
