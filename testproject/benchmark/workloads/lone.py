"""Requests that make a single read, and so pay for everything around it."""

from functools import cache as once

from django.conf import settings
from django.core.cache import cache
from django.template import Context, Engine

from ..store import data
from ..store.models import Product
from .bench import client, matching_products
from .checks import require

IS_OURS = settings.SYSTEM.app == "django_cachecontract"
TERMS = 'tenant="shop" depends="store.Product"'
BODY = "<h2>{{ pk }}</h2><p>{{ stock }} in stock</p>"


def stock_of(shop, pk):
    return Product.objects.filter(shop=shop, pk=pk).values_list("stock", flat=True).get()


def stock_by_hand(shop, pk):
    return cache.get_or_set(f"stock:{shop}:{pk}", lambda: stock_of(shop, pk))


@once
def cached_stock():
    if not IS_OURS:
        return stock_by_hand
    from django_cachecontract import cached

    return cached(tenant="shop", depends=[Product])(stock_of)


@once
def template():
    if IS_OURS:
        library = "django_cachecontract.templatetags.cachecontract"
        text = f'{{% cached "store.card" {TERMS} with pk=pk stock=stock %}}{BODY}{{% endcached %}}'
    else:
        library = "django.templatetags.cache"
        text = f"{{% cache 300 card shop pk stock %}}{BODY}{{% endcache %}}"
    return Engine(builtins=[library]).from_string(text)


@once
def slow_moving_product():
    if not IS_OURS:
        return client.product
    from django_cachecontract import CachedRow, register

    register(Product, CachedRow(name="slow_moving", key=["pk"], tenant="shop", check_every=2))
    return lambda shop, pk: Product.cached.slow_moving.get(pk)


def function(bench):
    products = bench.popular_products()
    stored = data.stored_products(pk for pks in products.values() for pk in pks)

    def check(answers, pks):
        require(answers == [stored[pk].stock for pk in pks], "A function's result is wrong.")

    yield from bench.warm_requests(cached_stock(), products, 1, check)


def fragment(bench):
    card = template()

    def render(shop, pk):
        return card.render(Context({"shop": shop, "pk": pk, "stock": shop}))

    def check(answers, pks):
        require(answers[0].startswith(f"<h2>{pks[0]}</h2>"), "A fragment is wrong.")

    yield from bench.warm_requests(render, bench.popular_products(), 1, check)


def row_with_check_every(bench):
    products = bench.popular_products()
    yield from bench.warm_requests(slow_moving_product(), products, 1, matching_products(products))
