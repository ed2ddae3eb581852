import asyncio
import gc
import weakref
from datetime import UTC, datetime
from decimal import Decimal
from enum import Enum
from io import StringIO
from threading import local
from zoneinfo import ZoneInfo

import pytest
from asgiref.sync import async_to_sync
from django.core.management import call_command
from django.db import connection, transaction
from django.db.models import F, Prefetch
from django.http import QueryDict
from django.test.utils import CaptureQueriesContext
from django.utils import translation
from django.utils.functional import SimpleLazyObject
from django.utils.safestring import mark_safe

from django_cachecontract import (
    SHARED,
    InvalidKey,
    TenantRequired,
    bypass,
    cached,
    scope,
    tallies,
    tenant,
)
from django_cachecontract.contracts import registry
from django_cachecontract.exceptions import InvalidContract
from django_cachecontract.testing import assert_hits, assert_misses, capture_reads, failing_loader
from testproject.shop.models import Category, Product, Review
from tests.adoption.examples import run_example
from tests.harness import wait_until
from tests.harness.factories import ProductFactory, ReviewFactory

TERMS = {"tenant": "shop", "owner": "tests", "max_stale": 5}


@pytest.fixture
def manual():
    return run_example("functions.md", "shop/summaries.py")


def outcomes(function, *args):
    with capture_reads(function) as reads:
        function(*args)
    return reads[0].outcomes


def summarise_elsewhere(shop_id, pk):
    summary = run_example("functions.md", "shop/summaries.py").summary
    with tenant(shop_id):
        return outcomes(summary, pk), summary(pk)


@pytest.mark.stacks("sqlite-embedded", "postgres-redis")
def test_a_result_follows_what_it_read(stack, product, manual):
    summary = manual.summary
    wait_until(lambda: "process" in outcomes(summary, product.pk))
    ProductFactory(shop=product.shop)
    with assert_hits(1, summary):
        assert summary(product_id=product.pk) == "Kettle: 0 reviews"
    other = stack.process()
    expected = {"redis" if stack.redis else "miss": 1}

    def is_shared():
        Product.objects.filter(pk=product.pk).update(stock=F("stock") + 1)
        summary(product.pk)
        return other.call(summarise_elsewhere, product.shop_id, product.pk)[0] == expected

    wait_until(is_shared)  # A new dependency is read from the database for its first second.

    ReviewFactory(product=product)
    assert summary(product.pk) == "Kettle: 1 reviews"
    with transaction.atomic():
        Product.objects.filter(pk=product.pk).update(name="Undone")
        assert summary(product.pk) == "Undone: 1 reviews"
        transaction.set_rollback(True)
    assert summary(product.pk) == "Kettle: 1 reviews"
    Product.objects.filter(pk=product.pk).update(name="Teapot")
    assert other.call(summarise_elsewhere, product.shop_id, product.pk)[1] == "Teapot: 1 reviews"
    assert summary(product.pk) == "Teapot: 1 reviews"
    assert registry.find("shop.summaries.summary").owner == "catalog"


def test_tenants_get_their_own_results(db, product, manual):
    manual.summary(product.pk)
    with tenant(ProductFactory().shop), pytest.raises(Product.DoesNotExist):
        manual.summary(product.pk)
    with tenant(None), pytest.raises(TenantRequired):
        manual.summary(product.pk)


def test_an_async_function_inherits_too(db, product, manual):
    @async_to_sync
    async def three_at_once():
        return await asyncio.gather(*(manual.total_price([product.pk]) for _ in range(3)))

    with assert_misses(1, manual.total_price):
        assert three_at_once() == [10] * 3
    Product.objects.update(price=12)
    assert three_at_once() == [12] * 3


def count_reviews():
    return Review.objects.count()


def name_of(pk):
    return Product.cached.by_id.get(pk).name


def echo(value, other=1):
    return [value]


def greeting():
    return translation.gettext("Yes")


def test_a_shared_function_cannot_hold_tenant_data(db, product):
    shared = TERMS | {"tenant": SHARED}
    with pytest.raises(InvalidContract, match="E007"):
        cached(**shared, depends=[Review])(count_reviews)()
    nested = cached(**shared)(name_of)
    assert nested(product.pk) == "Kettle"
    with tenant(ProductFactory().shop), pytest.raises(Product.DoesNotExist):
        nested(product.pk)
    with pytest.raises(InvalidContract, match="E008"):
        cached(**TERMS, depends=["auth.User"])(greeting)()


def test_vary_keeps_locales_and_users_apart(db, product):
    function = cached(**TERMS, vary=["locale", "user"])(greeting)
    with assert_misses(3):
        for user, language, word in [(1, "en", "Yes"), (1, "de", "Ja"), (2, "de", "Ja")] * 2:
            with scope(user=user), translation.override(language):
                assert function() == word


def test_arguments_that_differ_never_share_a_result(db, product):
    function = cached(**TERMS)(echo)
    noon = datetime(2026, 1, 1, 12, tzinfo=UTC)
    values = [
        *(1, "1", True, 1.0, Decimal(1), b"1", None, "None", "<b>", mark_safe("<b>")),
        *([1], (1,), {1}, [[1]], {1: 2}, [(1, 2)], {"a": 1, "b": 2}, {"b": 2, "a": 1}),
        *(QueryDict("a=1&a=2"), QueryDict("a=2")),
        *(noon, noon.astimezone(ZoneInfo("Europe/London")), noon.date()),
    ]
    with assert_misses(len(values)):
        for value in values * 2:
            assert repr(function(value)) == repr([value])
    with assert_hits(2):
        function(other=1, value=1).append("mine")
        assert function(1, 1) == [1]


class Price(int):
    currency = None


def spelled_out(value):
    return repr(value), getattr(value, "currency", None)


def test_arguments_that_only_look_alike_never_share_a_result(db, product):
    function = cached(**TERMS)(spelled_out)
    euros, pounds = Price(5), Price(5)
    euros.currency, pounds.currency = "EUR", "GBP"
    statuses = [Enum("Status", [name], module=name)(1) for name in ("paid", "banned")]
    values = [euros, pounds, *statuses, datetime.min, datetime.min.replace(fold=1), Product, Review]
    with assert_misses(len(values)):
        for value in values * 2:
            assert function(value) == spelled_out(value)


class Tracker:
    """As packages keep on each instance."""

    def __init__(self, instance, saved):
        self.instance, self.saved, self.itself = instance, saved, self

    @classmethod
    def kind(cls):
        return cls.__name__


class SlottedTracker(Tracker):
    __slots__ = ("saved",)


def saved_name(product):
    return product.tracker.saved


def test_a_helper_object_on_an_instance_is_keyed_by_its_attributes(db, product, caplog):
    function = cached(**TERMS)(saved_name)
    with assert_misses(4):
        for kind in (Tracker, SlottedTracker):
            for name in ["Old", "Older"] * 2:
                product.tracker = kind(product, name)
                assert function(product) == name
    for opaque in (local(), object(), lambda: 1, [0] * 100_001):
        product.tracker = Tracker(product, opaque)
        with capture_reads(function) as reads:
            assert function(product) is opaque
        assert reads[0].reasons == ("unkeyable argument",)
        with tenant(None), pytest.raises(TenantRequired):
            function(product)
    assert "argument 'product', in tracker" in caplog.text
    with pytest.raises(InvalidKey, match="is a Tracker"):
        function(Tracker(product, ""))


def stars(product):
    return [review.stars for review in product.shown]


def test_a_queryset_left_on_an_instance_is_keyed_without_being_run(db, product):
    function = cached(**TERMS)(stars)
    ReviewFactory(product=product)
    for queries in (1, 0):
        for least, expected in [(4, [4]), (5, [])]:
            product.shown = Review.objects.filter(stars__gte=least)
            with CaptureQueriesContext(connection) as made:
                assert function(product) == expected
            assert sum('"stars" >=' in each["sql"] for each in made) == queries


@pytest.mark.stacks("sqlite-embedded")
def test_a_function_that_is_switched_off_just_runs(stack, product):
    function = cached(**TERMS)(echo)
    anything = Product.objects.none()
    with bypass():
        assert function(anything)[0] is anything
    call_command("cachecontract", "disable", stdout=StringIO())
    assert function(anything)[0] is anything
    assert function(product)[0] is product
    with tenant(None), pytest.raises(TenantRequired):
        function(anything)


def test_a_class_method_keeps_subclasses_apart(db, product):
    kind = cached(**TERMS)(Tracker.kind.__func__)
    assert [kind(Tracker), kind(SlottedTracker)] == ["Tracker", "SlottedTracker"]

    class MadeForEachCall(Tracker):
        pass

    with pytest.raises(InvalidKey, match="argument 'cls'"):
        kind(MadeForEachCall)


def describe(product):
    return product.name, product.category.name, getattr(product, "twice", None)


def test_an_instance_is_keyed_by_what_it_holds(db, product):
    function = cached(**TERMS)(describe)
    joined = Product.objects.select_related("category")
    outdated, category = joined.get(), product.category
    Product.objects.update(name="Teapot")
    assert function(outdated)[0] == "Kettle"
    assert function(joined.get())[0] == "Teapot"
    category.name = "Renamed"
    category.save()
    assert function(joined.get())[1] == "Renamed"
    assert function(joined.annotate(twice=F("stock") * 2).get())[2] == 10
    with assert_hits(1):
        function(joined.get())

    assert function(SimpleLazyObject(lambda held=outdated: held))[0] == "Kettle"
    assert function(SimpleLazyObject(joined.get))[0] == "Teapot"
    outdated._draft = "unsaved"
    with assert_misses(1):
        function(outdated)

    reference = weakref.ref(outdated)
    del outdated
    gc.collect()
    assert reference() is None


def card(product):
    return product.name, product.category.name, [review.stars for review in product.reviews.all()]


def names_on_shelf(product):
    category = product.category
    return [each.name for each in getattr(category, "shelf", None) or category.products.all()]


def framed(product, inner):
    return globals()[inner](product)


def shelf(to_attr=None):
    rows = Product.objects.order_by("pk").prefetch_related("reviews")
    category = Category.objects.prefetch_related(Prefetch("products", rows, to_attr)).get()
    return category.shelf if to_attr else list(category.products.all())


@pytest.mark.parametrize("to_attr", [None, "shelf"])
@pytest.mark.parametrize("nested", [False, True])
def test_a_row_is_keyed_by_the_rest_of_its_list_only_if_that_is_used(
    db, product, monkeypatch, to_attr, nested
):
    for function in (card, names_on_shelf):
        monkeypatch.setitem(globals(), function.__name__, cached(**TERMS)(function))
    outer = cached(**TERMS)(framed) if nested else framed
    ReviewFactory(product=product)
    other = ProductFactory(shop=product.shop, category=product.category, name="Pan")
    assert outer(shelf(to_attr)[0], "card") == ("Kettle", product.category.name, [4])
    assert outer(shelf(to_attr)[0], "names_on_shelf") == ["Kettle", "Pan"]

    Product.objects.filter(pk=other.pk).update(name="Pot")
    with assert_misses(0):
        outer(shelf(to_attr)[0], "card")
    assert outer(shelf(to_attr)[0], "names_on_shelf") == ["Kettle", "Pot"]
    with assert_misses(0):
        outer(shelf(to_attr)[0], "names_on_shelf")


def test_a_returned_row_brings_its_current_list(db, product):
    function = cached(**TERMS)(echo)
    other = ProductFactory(shop=product.shop, category=product.category)
    for name in ("Pan", "Pot"):
        Product.objects.filter(pk=other.pk).update(name=name)
        assert names_on_shelf(function(shelf()[0])[0]) == ["Kettle", name]


def test_arguments_with_no_identity_are_refused_by_name(db, product):
    function = cached(**TERMS)(echo)
    endless = []
    endless.append(endless)
    for value in (object(), Product.objects.all(), Product(), [len], endless, [0] * 100_001):
        with pytest.raises(InvalidKey, match="echo's argument 'other'"):
            function(1, value)


def test_what_cannot_be_cached_is_refused_at_once():
    with pytest.raises(TypeError, match="Did you mean 'max_stale'"):
        cached(maxstale=5)
    with pytest.raises(TypeError, match="aren't its arguments"):
        cached(**TERMS)(lambda: 1)
    with pytest.raises(TypeError, match="generator"):
        cached(**TERMS)(Product.cached.by_id.contract.models_held.__func__)
    cached(name="tests.taken", **TERMS)(echo)
    with pytest.raises(TypeError, match=r"can't be named 'tests\.taken'"):
        cached(name="tests.taken", **TERMS)(greeting)
    with pytest.raises(TypeError, match="text as its name"):
        cached(name=3, **TERMS)(greeting)
    with pytest.raises(TypeError, match="brackets"):
        cached(greeting)


def test_a_function_cannot_take_the_name_of_a_models_contract(db, product):
    function = cached(name="shop.Product.by_id", **TERMS)(greeting)
    with pytest.raises(InvalidContract, match="E002"):
        function()
    assert registry.find("shop.Product.by_id").model is Product


def test_new_code_starts_afresh(db, product):
    for answer in (1, 2):
        module = {"__name__": "release"}
        exec(f"def answer(): return {answer}", module)
        assert cached(**TERMS)(module["answer"])() == answer


def test_bypass_and_stale_if_error_apply(db, product):
    function = cached(**TERMS, stale_if_error=True, depends=[Review])(count_reviews)
    assert function() == 0
    with bypass(), assert_misses(1):
        function()
    ReviewFactory(product=product)
    with failing_loader(function):
        assert function() == 0
    assert function() == 1


cached_depth_of = cached_adepth_of = None


def depth_of(levels):
    return levels and 1 + cached_depth_of(levels - 1)


async def adepth_of(levels):
    return levels and 1 + await cached_adepth_of(levels - 1)


def test_recursion_never_waits_for_its_own_loads(db, product, monkeypatch):
    monkeypatch.setitem(globals(), "cached_depth_of", cached(**TERMS)(depth_of))
    monkeypatch.setitem(globals(), "cached_adepth_of", cached(**TERMS)(adepth_of))
    before = tallies.totals()["throttled"]
    assert cached_depth_of(10) == async_to_sync(cached_adepth_of)(10) == 10
    assert tallies.totals()["throttled"] == before
