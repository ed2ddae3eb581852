"""The harness's own guarantees, which every other test takes for granted."""

import asyncio
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis
from django.conf import settings
from django.db import connection, connections, transaction

from testproject.shop.models import Shop
from tests.harness import ProcessDied, die, loads
from tests.harness.factories import ProductFactory, ShopFactory
from tests.harness.stacks import OPTIONAL_STACKS, STACKS

every_stack = pytest.mark.stacks(*STACKS, *OPTIONAL_STACKS)
one_stack = pytest.mark.stacks("sqlite-embedded")


def slugs(using="default"):
    return [shop.slug for shop in Shop.objects.using(using)]


def setting(name):
    return getattr(settings, name)


def find_shop(slug):
    return Shop.objects.get(slug=slug)


@every_stack
@pytest.mark.parametrize("run", [1, 2])
def test_tables_start_empty_and_commits_reach_threads_and_processes(stack, run):
    assert connection.vendor == {"postgres": "postgresql", "mariadb": "mysql"}.get(
        stack.vendor, stack.vendor
    )
    assert slugs() == []
    ProductFactory(shop__slug="one")
    with ThreadPoolExecutor() as pool:
        assert pool.submit(slugs).result() == ["one"]
    process = stack.process()
    assert process.call(slugs) == ["one"]
    assert process.call(setting, "CACHES") == settings.CACHES


@pytest.mark.stacks("sqlite-embedded", "postgres-embedded", "mariadb-embedded")
def test_aliases(stack):
    ShopFactory(slug="one")
    stack.connect("other")
    stack.connect("twin", database="default")
    Shop.objects.using("other").create(slug="two")
    assert (slugs(), slugs("twin"), slugs("other")) == (["one"], ["one"], ["two"])
    assert stack.process().call(slugs, "other") == ["two"]


def test_the_db_fixture_still_works(db):
    ShopFactory(slug="one")
    assert slugs() == ["one"]
    assert not transaction.get_autocommit()
    assert list(connections) == ["default"]


@one_stack
def test_a_process_reports_errors_and_its_own_death(stack):
    process = stack.process(settings={"TIME_ZONE": "Asia/Tokyo"}, env={"FLAVOUR": "plain"})
    assert process.call(os.getpid) == process.pid != os.getpid()
    assert process.call(setting, "TIME_ZONE") == "Asia/Tokyo"
    assert process.call(os.getenv, "FLAVOUR") == "plain"
    with pytest.raises(Shop.DoesNotExist):
        process.call(find_shop, "absent")
    with pytest.raises(ProcessDied):
        process.call(die)
    assert process.exitcode == -signal.SIGKILL


@one_stack
def test_loads_are_counted_in_every_thread_and_writes_are_not(stack):
    with loads() as seen, ThreadPoolExecutor() as pool:
        ShopFactory().save()
        assert seen == []
        slugs()
        pool.submit(slugs).result()
        asyncio.run(Shop.objects.acount())
    assert len(seen) == 3


@pytest.mark.parametrize(
    ("data", "expected"), [("current", b"new"), ("snapshot", b"old"), ("none", None)]
)
def test_redis_restarts_with_the_data_asked_for(redis_server, data, expected):
    redis_server.client().set("key", "old")
    redis_server.save()
    redis_server.client().set("key", "new")
    redis_server.restart(data)
    assert redis_server.client().get("key") == expected


def test_a_paused_redis_hangs(redis_server):
    redis_server.pause()
    with pytest.raises(redis.TimeoutError):
        redis.Redis.from_url(redis_server.url, socket_timeout=0.05).ping()
    redis_server.resume()
    assert redis_server.client().ping()
