"""The test helpers, under TestCase's transaction and with real commits."""

from datetime import timedelta
from functools import partial

import pytest
from django.db import OperationalError, connection
from django.db.models import Model

from django_cachecontract.testing import (
    advance_clock,
    assert_hits,
    assert_misses,
    capture_reads,
    check_contract,
    failing_cache,
    failing_loader,
)
from testproject.shop.models import Product, Shop
from tests.app.models.catalog import Brand, Item, Maker, Sample, Shelf, Slot
from tests.harness.factories import ProductFactory, ShopFactory

by_id = Product.cached.by_id
real_commits = pytest.mark.stacks("sqlite-embedded", "postgres-redis")


@pytest.fixture
def product(product):
    by_id.get(product.pk)
    return product


def test_a_wrong_count_fails_and_lists_the_reads(db, product):
    with pytest.raises(AssertionError) as failure, assert_hits(2):
        by_id.get_many([product.pk, 0])
    assert str(failure.value) == (
        "1 cache hits, 2 expected. Reads:\n1. shop.Product.by_id: 1 process, 1 miss (cold)"
    )
    with pytest.raises(AssertionError, match="0 cache misses, 1 expected"), assert_misses(1):
        by_id.get(product.pk)


def test_counts_can_be_narrowed_to_contracts(db, product):
    with assert_hits(0, Item.cached.by_id), assert_hits(1, "shop.product.by_id"):
        by_id.get(product.pk)
    with pytest.raises(TypeError, match=r"Model\.cached\.name"), assert_hits(0, Product):
        pass


def expire(product):
    advance_clock(timedelta(seconds=by_id.contract.ttl / 2))
    with assert_hits(1):
        by_id.get(product.pk)
    advance_clock(by_id.contract.ttl / 2)
    with assert_misses(1):
        by_id.get(product.pk)


def fail_the_cache(product):
    with failing_cache(), assert_misses(2):
        by_id.get(product.pk)
        Product.objects.update(name="Renamed")
        assert by_id.get(product.pk).name == "Renamed"
    assert by_id.get(product.pk).name == "Renamed"
    with assert_hits(1):
        by_id.get(product.pk)


def fail_the_loader(product):
    with failing_loader(by_id):
        assert by_id.get(product.pk) == product
        assert Item.cached.stock.get(1) is None
        with pytest.raises(OperationalError):
            by_id.get(0)
    with failing_loader(error=TimeoutError()), pytest.raises(TimeoutError):
        Item.cached.stock.get(2)
    assert by_id.get_many([0]) == {}


@pytest.mark.parametrize("story", [expire, fail_the_cache, fail_the_loader])
class TestFaults:
    def test_in_a_test_case(self, db, product, story):
        story(product)

    @real_commits
    def test_with_real_commits(self, stack, product, story):
        story(product)


@pytest.mark.stacks("postgres-redis")
def test_failing_redis_alone_leaves_memory_serving(stack, product):
    def commands():
        return stack.redis.client().info("commandstats")["cmdstat_evalsha"]["calls"]

    before = commands()
    with failing_cache(redis_only=True):
        by_id.get(product.pk)  # Turning to the outbox replays the product's creation.
        with assert_hits(1):
            by_id.get(product.pk)
    assert commands() == before
    by_id.get(product.pk)
    assert commands() > before


@pytest.mark.parametrize("by", [0, -1, "soon", None])
def test_the_clock_only_goes_forward(by):
    with pytest.raises(ValueError, match="positive seconds"):
        advance_clock(by)


def make_item(shop=None):
    shop = shop or ShopFactory()
    return Item.objects.create(
        shop=shop,
        shelf=Shelf.objects.create(shop=shop, name="top"),
        brand=Brand.objects.create(name="Acme"),
        maker=Maker.objects.create(),
        code=f"code {Item.objects.count()}",
    )


@pytest.mark.parametrize("name", ["by_code", "on_sale", "trusted", "by_two", "shelves"])
def test_sound_contracts_pass_the_check(db, name):
    steps = check_contract(getattr(Item.cached, name), make_item)
    expected = {
        "create",
        "change Item.code",
        "change Brand.name",
        "move Item to another tenant",
        "delete",
    }
    assert expected <= set(steps)


def test_the_check_follows_a_path_to_the_tenant(db):
    def make_slot():
        return Slot.objects.create(shelf=Shelf.objects.create(shop=ShopFactory()))

    steps = check_contract(Slot.cached.by_height, make_slot)
    assert {"move Slot to another tenant", "move Shelf to another tenant"} <= set(steps)


def test_the_check_copes_with_a_save_that_refuses_and_a_soft_delete(db, monkeypatch):
    def save(sample, **options):
        if sample.char != "valid":
            raise ValueError
        Model.save(sample, **options)

    monkeypatch.setattr(Sample, "save", save)
    monkeypatch.setattr(Sample, "delete", lambda _: Sample.objects.update(boolean=False))
    steps = check_contract(Sample.cached.by_id, partial(Sample.objects.create, char="valid"))
    assert {"change Sample.char", "create"} <= set(steps)


def test_the_check_leaves_out_a_delete_that_is_forbidden(db):
    def make_ordered_product():
        product = ProductFactory()
        order = product.shop.orders.create(total=0)
        return order.lines.create(product=product, quantity=1, unit_price=1).product

    steps = check_contract(by_id, make_ordered_product)
    assert ("change Product.name" in steps, "delete" in steps) == (True, False)


@real_commits
def test_the_check_takes_a_factory_boy_factory(stack):
    with capture_reads() as reads:
        assert "change Product.price" in check_contract(by_id, ProductFactory)
    assert any("invalidated" in read.reasons for read in reads)


def test_the_check_finds_an_undeclared_trigger(db):
    with connection.cursor() as cursor:
        cursor.execute(
            f"CREATE TRIGGER restock AFTER UPDATE ON {Maker._meta.db_table} "
            f"BEGIN UPDATE {Item._meta.db_table} SET stock = stock + 1; END"
        )
    with pytest.raises(AssertionError, match=r"wrong after the step 'change Maker\.rank'"):
        check_contract(Item.cached.stock, make_item)


def test_the_check_refuses_to_prove_nothing(db):
    shop = ShopFactory()
    with pytest.raises(ValueError, match="two tenants"):
        check_contract(Item.cached.by_id, partial(make_item, shop=shop))
    assert check_contract(Item.cached.by_id, partial(make_item, shop=shop), other={"shop": None})
    with failing_cache(), pytest.raises(AssertionError, match="Nothing was cached"):
        check_contract(Item.cached.by_id, make_item)
    with pytest.raises(TypeError, match=r"saved app\.Item"):
        check_contract(Item.cached.by_id, Shop)
    with pytest.raises(ValueError, match="a new row on each call"):
        check_contract(Item.cached.by_id, Item.objects.first)
