import pytest
from asgiref.sync import async_to_sync
from django.db.models import Prefetch
from django.http import Http404

from django_cachecontract import InvalidKey
from django_cachecontract.shortcuts import aprefetch_cached, get_or_404, prefetch_cached
from testproject.shop.models import Category, Order, Product
from tests.adoption.examples import run_example
from tests.app.models.relations import Anthem, Country, Tower, Town
from tests.harness.factories import CategoryFactory, ProductFactory


@pytest.mark.parametrize("name", ["price", "async_price"])
def test_a_row_or_a_404(db, product, name):
    view = getattr(run_example("relations.md", "shop/views.py"), name)
    view = view if name == "price" else async_to_sync(view)
    assert view(None, product.pk).content == view(None, str(product.pk)).content == b"10.00"
    for key in (0, ProductFactory().pk, "abc", "9" * 30, "\0"):
        with pytest.raises(Http404):
            view(None, key)


def test_the_views_own_mistakes_are_not_404s(db, product):
    for key in [(), ("1", "2"), (product.shop,), (None,)]:
        with pytest.raises(InvalidKey):
            get_or_404(Product.cached.by_id, *key)
    with pytest.raises(TypeError, match="takes a CachedRow"):
        get_or_404(Product.cached.in_category, 1)
    with pytest.raises(TypeError, match=r"Model\.cached\.name"):
        get_or_404(Product, 1)


def test_the_manuals_listings(db, product, django_assert_num_queries):
    listings = run_example("relations.md", "shop/listings.py")
    others = ProductFactory.create_batch(
        3, shop=product.shop, category=product.category, active=False
    )
    order = Order.objects.create(shop=product.shop, total=0)
    for each in [product, *others, product]:
        order.lines.create(product=each, quantity=1, unit_price=1)
    expected = [line.product.name for line in order.lines.all()]
    for queries in (2, 1):
        with django_assert_num_queries(queries):
            assert listings.product_names(order) == expected

    empty = CategoryFactory(shop=product.shop)
    with django_assert_num_queries(2):
        shelves = listings.shelves(Category.objects.all())
        assert shelves == {product.category.name: [product], empty.name: []}
        assert shelves[product.category.name][0].category == product.category


def test_each_kind_of_relation(db, django_assert_num_queries):
    fr, de = (Country.objects.create(code=code) for code in ("fr", "de"))
    paris, lyon, _ = (Town.objects.create(country=country) for country in (fr, fr, None))
    anthem = Anthem.objects.create(country=fr)
    towns = async_to_sync(aprefetch_cached)(Town.objects.all(), "country", Country.cached.by_code)
    prefetch_cached([fr, de], "town_set", Town.cached.in_country)
    fresh = prefetch_cached(Country.objects.order_by("pk"), "anthem", Anthem.cached.of_country)
    with django_assert_num_queries(0):
        assert [town.country for town in towns] == [fr, fr, None]
        assert (list(fr.town_set.all()), de.town_set.count()) == ([paris, lyon], 0)
        assert fresh[0].anthem == anthem
        assert fresh[0].anthem.country is fresh[0]
    assert not hasattr(fresh[1], "anthem")
    assert list(fr.town_set.filter(pk=lyon.pk)) == [lyon]
    fr.town_set.remove(paris)
    assert list(fr.town_set.all()) == [lyon]
    assert prefetch_cached([], "anything", Town.cached.in_country) == []


def test_rows_that_are_already_loaded_are_kept(db):
    country = Country.objects.create(code="fr")
    Town.objects.bulk_create([Town(country=country), Town(country=country)])
    town = Town.objects.select_related("country").first()
    joined = town.country
    assert prefetch_cached([town], "country", Country.cached.by_code)[0].country is joined

    chosen = Prefetch("town_set", Town.objects.filter(pk=town.pk))
    countries = Country.objects.prefetch_related(chosen)
    assert prefetch_cached(countries, "town_set", Town.cached.in_country)[0].town_set.count() == 1


def test_a_contract_that_does_not_fit_is_refused(db, product):
    category, country = product.category, Country.objects.create(code="fr")
    for arguments, message in [
        (([category], "products", Product.cached.in_category), "to_attr"),
        (([country], "tower_set", Tower.cached.in_country), "to_attr"),
        (([category], "product", Product.cached.in_category), "Did you mean 'products'"),
        (([product], "category", Category.cached.by_slug), "keyed by 'id'"),
        (([product], "category", Product.cached.by_id), "CachedRow of shop.Category"),
    ]:
        with pytest.raises(ValueError, match=message):
            prefetch_cached(*arguments)
    with pytest.raises(ValueError, match="already an attribute"):
        prefetch_cached([category], "products", Product.cached.in_category, to_attr="name")
    country._state.db = "other"
    with pytest.raises(ValueError, match="these rows are in 'other'"):
        prefetch_cached([country], "town_set", Town.cached.in_country)
