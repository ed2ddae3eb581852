"""The same behaviour in Redis mode and embedded mode."""

import asyncio
import re
import time
from contextlib import contextmanager
from decimal import Decimal
from unittest import mock

import pytest
from asgiref.sync import async_to_sync
from django.contrib.auth.models import AnonymousUser, User
from django.db import OperationalError, connection, transaction
from django.utils import translation
from freezegun import freeze_time

from django_cachecontract import InvalidKey, TenantRequired, bypass, clock, scope, tallies, tenant
from django_cachecontract.backends.memory import memory
from django_cachecontract.backends.redis.connection import RedisConnection
from django_cachecontract.exceptions import ListTooLong
from django_cachecontract.reads import reader, redis_tier, rows
from testproject.shop.models import Product, Review
from tests.app.models.catalog import Greeting, Item, ItemProxy, Pair, role
from tests.catalog import cached_answers, differences, keys_of, plain, stock_shop, true_answers
from tests.harness import loads, wait_until
from tests.harness.factories import ProductFactory, ReviewFactory, ShopFactory


@contextmanager
def outcomes():
    before, found = tallies.totals(), {}
    yield found
    after = tallies.totals() - before
    found.update({name: after[name] for name in tallies.OUTCOMES if after[name]})


def name_and_outcome(shop, pk):
    with outcomes() as seen, tenant(shop):
        name = Product.cached.by_id.get(pk).name
    return name, seen


def test_each_tier_in_turn(stack):
    product = ProductFactory(name="Kettle")
    with tenant(product.shop):
        with loads() as queries, outcomes() as seen, scope():
            assert [Product.cached.by_id.get(product.pk) for _ in range(2)] == [product] * 2
        assert (len(queries), seen) == (1, {"miss": 1, "memo": 1})
        with loads() as queries, outcomes() as seen, scope():
            assert [Product.cached.by_id.get(product.pk) for _ in range(2)] == [product] * 2
        assert (queries, seen) == ([], {"process": 1, "memo": 1})
    elsewhere = stack.process().call(name_and_outcome, product.shop_id, product.pk)
    assert elsewhere == ("Kettle", {"redis" if stack.redis else "miss": 1})


def test_every_contract_equals_the_orm_and_then_needs_no_load(stack):
    keys = keys_of(stock_shop(), stock_shop())
    truth = true_answers(keys)
    assert not differences(cached_answers(keys), truth)
    with loads() as queries:
        assert not differences(cached_answers(keys), truth)
    assert queries == []
    assert not differences(stack.process().call(cached_answers, keys), truth)
    with bypass():
        assert not differences(cached_answers(keys), truth)


@pytest.mark.stacks("postgres-redis")
def test_a_scope_of_hits_makes_one_round_trip(stack):
    shop = ShopFactory()
    pks = [ProductFactory(shop=shop).pk for _ in range(20)]
    with tenant(shop):
        Product.cached.by_id.get_many(pks)
        with mock.patch.object(
            RedisConnection, "send", autospec=True, side_effect=RedisConnection.send
        ) as send:
            for scopes in (1, 2, 3):
                with scope():
                    assert [Product.cached.by_id.get(pk).pk for pk in pks] == pks
                assert send.call_count == scopes


def test_tenants_never_see_each_other(stack):
    a, b = stock_shop(), stock_shop()
    for _ in range(2):
        with tenant(a.shop):
            assert Item.cached.by_code.get("A").pk == a.item.pk
            assert Item.cached.by_id.get(a.item.pk) == a.item
        with tenant(b.shop):
            assert Item.cached.by_code.get("A").pk == b.item.pk
            assert Item.cached.on_shelf.get(a.shelf) == []
            assert Item.cached.by_id.get_many([a.item.pk]) == {}


def test_a_scoped_read_needs_a_tenant(stack):
    product = ProductFactory()
    message = re.escape("shop.Product.by_id")
    with pytest.raises(TenantRequired, match=message):
        Product.cached.by_id.get(product.pk)
    with pytest.raises(TenantRequired, match=message), bypass():
        Product.cached.by_id.get_many([product.pk])
    with pytest.raises(TenantRequired, match=message), tenant(product.shop), tenant(None):
        asyncio.run(Product.cached.by_id.aget(product.pk))


def test_a_batch_loads_its_misses_in_one_query(stack):
    a = stock_shop()
    first, second, third = (item.pk for item in a.items)
    with tenant(a.shop):
        Item.cached.by_id.get(second)
        with loads() as queries:
            found = Item.cached.by_id.get_many([third, str(second), 987_654, a.item, third])
        assert (list(found), len(queries)) == ([third, second, first], 1)
        assert list(found.values()) == a.items[::-1]
        assert Item.cached.by_id.get_many(()) == {}

        Item.objects.create(shop=a.shop, shelf=a.shelf, code="0")
        loose = Item.objects.create(shop=a.shop, code="loose")
        with loads() as queries:
            lists = Item.cached.on_shelf.get_many([a.shelf, a.spare, None])
        codes = {key: [item.code for item in items] for key, items in lists.items()}
        assert codes == {a.shelf.pk: ["0", "A", "B"], a.spare.pk: [], None: [loose.code]}
        assert len(queries) == 1
        assert plain(lists[a.shelf.pk][1]) == plain(Item.objects.get(pk=first))

        pairs = Pair.cached.by_id.get_many([(a.shop.pk, 1), [a.shop, "2"]])
        assert pairs == {(a.shop.pk, 1): a.pair}
        assert Item.cached.stock.get_many([a.shelf, a.spare]) == {a.shelf.pk: 3, a.spare.pk: None}
        joined = Item.cached.by_code.get_many(["A", "B", "nothing"])
        assert {code: item.brand.name for code, item in joined.items()} == dict.fromkeys(
            "AB", "brand"
        )
        assert Item.cached.trusted.get_many([a.shelf, a.spare]) == {
            a.shelf.pk: a.items,
            a.spare.pk: [],
        }
        assert [item.worth for item in Item.cached.on_sale.get_many(a.items).values()] == [2] * 3


@contextmanager
def later(seconds):
    real = clock.now
    with mock.patch.object(clock, "now", lambda: real() + seconds):
        yield


def test_misses_are_kept_briefly_and_values_for_a_jittered_ttl(stack):
    shop = ShopFactory()
    pks = [ProductFactory(shop=shop).pk for _ in range(10)]
    with tenant(shop):
        Product.cached.by_id.get_many([*pks, 987_654])
        with loads() as queries, pytest.raises(Product.DoesNotExist):
            Product.cached.by_id.get(987_654)
        assert queries == []
        left = {entry.key[0]: entry.expires - clock.now() for _, entry in memory().entries()}
        assert 20 < left.pop(987_654) <= 30
        assert all(260 < seconds <= 300 for seconds in left.values())
        assert max(left.values()) - min(left.values()) > 1
        if stack.redis:
            client = stack.redis.client()
            assert all(0 < client.ttl(key) <= 300 for key in client.scan_iter("*by_id*"))
        else:
            with later(31), outcomes() as seen:
                Product.cached.by_id.get_many([*pks, 987_654])
            assert seen == {"process": 10, "miss": 1}


def test_an_error_is_not_cached(stack):
    product = ProductFactory()
    with tenant(product.shop), scope():
        with mock.patch.object(rows, "run", side_effect=OperationalError("gone")):
            with pytest.raises(OperationalError):
                Product.cached.by_id.get(product.pk)
        assert Product.cached.by_id.get(product.pk) == product


def test_reads_inside_transactions_fill_and_hit(stack):
    product = ProductFactory()
    with tenant(product.shop):
        Review.cached.newest.get(product)  # A process's first read happens outside.
        for expected in ("miss", "process"):
            with outcomes() as seen, scope(), transaction.atomic():
                assert Review.objects.count() == 0
                assert Product.cached.by_id.get(product.pk) == product
            assert seen == {expected: 1}
        with loads() as queries, transaction.atomic():
            assert [Product.cached.by_id.get(product.pk) for _ in range(3)] == [product] * 3
        assert queries == []


def test_async_reads_give_the_same_and_hits_stay_on_the_loop(stack):
    review = ReviewFactory(stars=5)
    product = review.product

    async def read():
        with tenant(product.shop_id), scope():
            assert await Product.cached.by_id.aget(product.pk) == product
            assert await Review.cached.rating.aget(product) == {"average": 5, "count": 1}
            assert await Product.cached.by_id.aget_many([0, product]) == {product.pk: product}
            with mock.patch.object(reader, "sync_to_async", side_effect=AssertionError):
                assert await Product.cached.by_id.aget(str(product.pk)) == product
                assert await Product.cached.by_id.aget_many([0, product]) == {product.pk: product}
                with pytest.raises(Product.DoesNotExist):
                    await Product.cached.by_id.aget(0)
            keys = Product.objects.values_list("pk", flat=True)
            return await Product.cached.by_id.aget_many(keys)

    assert async_to_sync(read)() == {product.pk: product}


def test_vary_keeps_users_locales_and_roles_apart(stack):
    ann, bob = User.objects.create(username="ann"), User.objects.create(username="bob")
    seen = set()
    for repeat in range(2):
        with loads() as queries:
            for user in (ann, bob, AnonymousUser()):
                for language in ("en", "de"):
                    for name in ("guest", "member"):
                        role.set(name)
                        with scope(user=user), translation.override(language):
                            value = Greeting.cached.personal.get()
                        assert value[:2] == (language, name)
                        seen.add(value)
        assert len(queries) == (0 if repeat else 12)
    assert len(seen) == 12
    with pytest.raises(InvalidKey, match="varies by user"):
        Greeting.cached.personal.get()
    role.set(object())
    with pytest.raises(InvalidKey, match="no stable identity"), scope(user=ann):
        Greeting.cached.personal.get()


@pytest.mark.stacks("sqlite-embedded")
def test_a_proxy_gets_its_own_instances(stack):
    a = stock_shop()
    with tenant(a.shop):
        assert type(Item.cached.by_id.get(a.item.pk)) is Item
        assert type(ItemProxy.cached.by_id.get(a.item.pk)) is ItemProxy
        Item.objects.update(name="changed")
        assert ItemProxy.cached.by_id.get(a.item.pk).name == "changed"
    with pytest.raises(AttributeError, match="Did you mean 'by_id'"):
        Item.cached.by_idd  # noqa: B018


@pytest.mark.stacks("sqlite-embedded")
def test_a_list_with_no_limit_is_refused_rather_than_cut(stack):
    shop = ShopFactory()
    Item.objects.bulk_create(Item(shop=shop, code=str(n)) for n in range(10_001))
    with tenant(shop), pytest.raises(ListTooLong, match="by_double"):
        Item.cached.by_double.get(0)


@pytest.mark.stacks("postgres-redis")
def test_redis_holds_no_raw_key_values(stack):
    product = ProductFactory(sku="TOP-SECRET", price=Decimal(1))
    with tenant(product.shop):
        Product.cached.by_sku.get("TOP-SECRET")
    keys = [key.decode() for key in stack.redis.client().scan_iter()]
    assert any(re.fullmatch(r"cc:\w{16}:shop\.Product\.by_sku:\w{32}", key) for key in keys)
    assert not any("SECRET" in key.upper() for key in keys)


@pytest.mark.stacks("postgres-redis", "postgres-embedded")
def test_a_connection_that_switches_schema_gets_that_schemas_rows(stack):
    product = ProductFactory(name="public")
    raw = stack.raw_connection()
    raw.execute("CREATE SCHEMA other; CREATE TABLE other.shop_product AS TABLE shop_product")
    stack.callback(raw.execute, "DROP SCHEMA other CASCADE")
    raw.execute("UPDATE other.shop_product SET name = 'other'")
    with tenant(product.shop), scope(), connection.cursor() as cursor:
        for path, expected in [("public", "public"), ("other, public", "other")] * 2:
            cursor.execute(f"SET search_path TO {path}")
            assert Product.cached.by_id.get(product.pk).name == expected
        with transaction.atomic():
            cursor.execute("SET LOCAL search_path TO public")
            assert Product.cached.by_id.get(product.pk).name == "public"
        assert Product.cached.by_id.get(product.pk).name == "other"
        cursor.execute("SELECT set_config(%s, %s, false)", ["search_path", "public"])
        assert Product.cached.by_id.get(product.pk).name == "public"
        cursor.execute("SELECT SET_CONFIG('SEARCH_PATH', 'other, public', false)")
        assert Product.cached.by_id.get(product.pk).name == "other"

        computed = "SELECT set_config('search_path', current_setting('app.schema'), false)"
        for schema in ("public", "other"):
            cursor.execute("SELECT set_config('app.schema', %s, false)", [f"{schema}, public"])
            cursor.execute(computed)
            assert Product.cached.by_id.get(product.pk).name == schema
        cursor.execute("SET LOCAL statement_timeout = 0; SET search_path = public")
        assert Product.cached.by_id.get(product.pk).name == "public"

        raw.execute("CREATE ROLE other SUPERUSER")
        stack.callback(raw.execute, "DROP ROLE other")
        cursor.execute("RESET search_path")
        for switch, expected in [("RESET ROLE", "public"), ("set role other", "other")] * 2:
            cursor.execute(switch)
            assert Product.cached.by_id.get(product.pk).name == expected
        cursor.execute("SELECT set_config('role', %s, false)", ["none"])
        assert Product.cached.by_id.get(product.pk).name == "public"


@pytest.mark.stacks("sqlite-embedded")
def test_managers_that_filter_by_the_moment(stack):
    a = stock_shop()
    with tenant(a.shop):
        assert Item.cached.recent.get(a.shelf) == a.items
        assert Item.cached.recent.contract.ttl == Item.cached.recent.contract.max_stale
        assert Item.cached.on_sale.get(a.item) == a.item
        assert Item.cached.on_sale.contract.ttl == 300
        with mock.patch.object(type(Item.visible), "wanted", {"name": "other"}):
            assert Item.cached.on_sale.get_many(a.items[1:]) == {}


@pytest.mark.stacks("postgres-redis")
def test_empty_lists_count_against_the_cap_on_misses(stack, monkeypatch):
    monkeypatch.setattr(redis_tier, "MAX_SHARED_NEGATIVES", 5)
    with tenant(stock_shop().shop):
        assert not any(Item.cached.on_shelf.get_many(range(-20, 0)).values())
    wait_until(lambda: len(stack.redis.client().keys("*on_shelf*")) == 5)


@pytest.mark.stacks("sqlite-embedded")
def test_caching_goes_on_after_time_was_frozen(stack):
    product = ProductFactory()
    with tenant(product.shop):
        with freeze_time("2040-01-01"):
            assert Product.cached.by_id.get(product.pk) == product
            assert clock.now() < time.time()
        with outcomes() as seen:
            assert Product.cached.by_id.get(product.pk) == product
    assert seen == {"process": 1}
