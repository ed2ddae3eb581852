"""The short cuts on the way to Redis keep the promises."""

import asyncio
from unittest import mock

import pytest
from asgiref.sync import async_to_sync
from django.core.management import call_command
from django.db import OperationalError

from django_cachecontract import clock, scope, tallies, tenant
from django_cachecontract.backends.memory import memory
from django_cachecontract.backends.redis.client import redis_client
from django_cachecontract.backends.redis.connection import RedisConnection
from django_cachecontract.freshness import ledger_follower
from django_cachecontract.freshness.catalog import Catalog
from django_cachecontract.freshness.database import open_database
from django_cachecontract.operations import keyspace
from django_cachecontract.reads import reader
from django_cachecontract.tasks import drain_outbox
from testproject.shop.models import Product
from tests.faults.tools import DELIVERY
from tests.harness import loads, wait_until
from tests.harness.crowds import commands
from tests.harness.factories import ProductFactory

pytestmark = pytest.mark.stacks("postgres-redis")


def read(product):
    with scope(), tenant(product.shop_id):
        return Product.cached.by_id.get(product.pk).name


async def aread(product):
    with scope(), tenant(product.shop_id):
        return (await Product.cached.by_id.aget(product.pk)).name


def rename(pk, name):
    Product.objects.filter(pk=pk).update(name=name)


@pytest.fixture
def product(stack, settings):
    settings.CACHECONTRACT = {**settings.CACHECONTRACT, "REDIS_TIMEOUT": 1}
    product = ProductFactory(name="old")
    assert read(product) == read(product) == "old"
    return product


def test_a_quiet_spell_hides_no_delivery(stack, product, monkeypatch):
    monkeypatch.setattr(ledger_follower, "QUIET_SPELL", 3600)
    writer = stack.process()
    for name in ("one", "two"):
        assert read(product) == read(product) != name
        writer.call(rename, product.pk, name)
        assert read(product) == name
    for name in ("three", "four"):  # Now it is the fetch of another row that checks.
        other = ProductFactory(shop=product.shop)
        assert read(product) == read(product) != name
        writer.call(rename, product.pk, name)
        with scope(), tenant(product.shop_id):
            Product.cached.by_id.get(other.pk)
            assert Product.cached.by_id.get(product.pk).name == name


def test_a_scopes_check_is_awaited_on_the_event_loop(stack, product):
    writer = stack.process()
    writer.call(rename, product.pk, "new")
    assert async_to_sync(aread)(product) == "new"
    drain_outbox()
    with mock.patch.object(reader, "sync_to_async", side_effect=AssertionError):
        assert async_to_sync(aread)(product) == "new"


def test_a_hung_redis_doesnt_stop_the_event_loop(stack, product):
    async def read_beside_other_work():
        reading = asyncio.ensure_future(aread(product))
        await asyncio.sleep(0)
        assert not reading.done() and not redis_client().breaker.is_open
        return await reading

    stack.redis.pause()
    assert async_to_sync(read_beside_other_work)() == "old"
    assert redis_client().breaker.is_open


@pytest.mark.parametrize("then_restored", [False, True])
def test_a_cancelled_check_leaves_its_answer_to_nobody(stack, product, then_restored):
    async def cancel():
        reading = asyncio.ensure_future(aread(product))
        await asyncio.sleep(0)
        assert reading.cancel()
        await asyncio.wait([reading])

    writer = stack.process()
    stack.redis.pause()
    async_to_sync(cancel)()
    stack.redis.resume()
    stack.redis.save()
    writer.call(rename, product.pk, "new")
    if then_restored:
        stack.redis.restart("snapshot")
    assert async_to_sync(aread)(product) == "new"


def test_an_async_read_after_redis_restarts(stack, product):
    stack.redis.restart(data="none")
    stack.process().call(rename, product.pk, "new")
    assert async_to_sync(aread)(product) == "new"
    assert not redis_client().breaker.is_open


def test_a_store_that_nobody_waited_for_is_counted_when_it_fails(stack, product):
    other = ProductFactory(shop=product.shop, name="other")
    stack.redis.client().config_set("maxmemory", 1)
    assert read(other) == "other"
    wait_until(lambda: read(product) and tallies.totals()["store_failed"] == 1)


def test_large_values_cross_a_few_megabytes_at_a_time(stack, product):
    text = "x" * 500_000
    pks = [ProductFactory(shop=product.shop, description=text).pk for _ in range(20)]
    sizes, exchange = [], RedisConnection.exchange

    def size_of(part):
        if isinstance(part, list | tuple):
            return sum(map(size_of, part))
        return len(part) if isinstance(part, bytes) else 0

    def measured(connection, commands, later):
        replies = exchange(connection, commands, later)
        sizes.append(size_of([commands, replies]))
        return replies

    with tenant(product.shop_id), mock.patch.object(RedisConnection, "exchange", measured):
        for tier in ("miss", "redis"):
            memory().clear()
            before = tallies.totals()[tier]
            found = Product.cached.by_id.get_many(pks)
            assert [each.description for each in found.values()] == [text] * 20
            assert tallies.totals()[tier] - before == 20
    assert max(sizes) < 5_000_000


def test_large_entries_can_all_be_looked_up_for_upkeep(stack, product):
    pks = [ProductFactory(shop=product.shop, description="x" * 500_000).pk for _ in range(20)]
    with tenant(product.shop_id):
        Product.cached.by_id.get_many(pks)
        cache, _ = Product.cached.by_id.open()
    keys = [cache.redis_key((pk,)) for pk in pks]
    assert list(keyspace.valid_entries(cache.follower, keys)) == keys


def test_a_row_that_only_redis_has_needs_no_database_connection(stack, product):
    memory().clear()
    drain_outbox()
    before = tallies.totals()
    with mock.patch.object(reader.Reader, "_connect", side_effect=AssertionError):
        assert read(product) == "old"
    assert tallies.totals() - before == {"redis": 1}


def test_a_row_that_is_known_to_be_invalid_takes_no_separate_check(stack, product):
    rename(product.pk, "new")
    assert stack.process().call(read, product) == "new"
    drain_outbox()
    exchange = RedisConnection.exchange
    with mock.patch.object(
        RedisConnection, "exchange", autospec=True, side_effect=exchange
    ) as sent:
        assert read(product) == "new"
    assert sent.call_count == 1


def test_a_row_from_redis_isnt_served_under_an_old_watermark(stack, product):
    memory().clear()
    with mock.patch(DELIVERY):
        rename(product.pk, "new")
    stack.redis.client().hset(*stack.redis.client().keys("*:state"), "watermark", 1)
    with mock.patch.object(clock, "now", lambda now=clock.now: now() + 60):
        with mock.patch.object(ledger_follower, "MAX_CLOCK_JUMP", 3600):
            assert read(product) == "new"


def test_a_lease_outlasts_news_of_the_catalog(stack, product):
    """Other processes would take a lease that changes hands for a load that failed."""
    other, connect = ProductFactory(shop=product.shop, name="other"), reader.Reader._connect

    def connect_after_news(self, cache):
        cache.bound.catalog.revision += 1
        return connect(self, cache)

    with mock.patch.object(reader.Reader, "_connect", connect_after_news), commands() as sent:
        assert read(other) == "other"
    assert (sent["fetch"], sent["store"]) == (1, 1)
    memory().clear()
    with loads() as seen:
        assert (read(other), seen) == ("other", [])


def test_a_failure_to_read_the_catalog_doesnt_stop_hits(stack, product):
    database, state = open_database("default")
    database.catalog.expire(clock.now())
    assert read(product) == "old"
    drain_outbox()
    with mock.patch.object(Catalog, "_read", side_effect=OperationalError):
        with pytest.raises(OperationalError):
            database.refresh(state, 0)
        assert read(product) == "old"


@pytest.mark.parametrize("tier", ["process", "redis"])
def test_a_switch_that_couldnt_be_read_at_first_isnt_ignored(stack, product, tier):
    stack.process().call(call_command, "cachecontract", "disable", "shop.Product.by_id")
    with mock.patch.object(Catalog, "refresh"):  # As from inside an old snapshot.
        read(product)
    if tier == "redis":
        memory().clear()
    with loads() as seen:
        assert (read(product), len(seen)) == ("old", 1)
