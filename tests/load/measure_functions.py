"""Times a scope that makes one warm call, beside the same job written by hand on django-redis.

Run it with ``pytest tests/load/measure_functions.py -s``. It isn't part of the suite. The two take
turns, and each figure is the median of the turns, by the wall clock and by this process's CPU.
"""

from statistics import median
from time import perf_counter, process_time

import pytest
from django.core.cache import cache
from django.template import Context, Template

from django_cachecontract import cached, scope, tenant
from testproject.shop.models import Product, Review
from tests.harness import loads, wait_until
from tests.harness.factories import ProductFactory

TERMS = {"tenant": "shop", "owner": "tests", "max_stale": 30}
TURNS, CALLS = 40, 50
OURS = '{% load cachecontract %}{% cached "card" tenant="shop" owner="t" max_stale=30 '
BODY = "<h2>{{ product.name }}</h2>{{ product.reviews.count }} reviews"


def summary(pk):
    return {"name": "Kettle", "reviews": Review.objects.filter(product=pk).count()}


def by_hand(shop, pk):
    key = f"summary:{shop}:{pk}"
    if (value := cache.get(key)) is None:
        cache.set(key, value := summary(pk))
    return value


def workloads(product):
    shop, pk, function = product.shop_id, product.pk, cached(**TERMS)(summary)
    ours = Template(OURS + "with product=product %}" + BODY + "{% endcached %}")
    theirs = Template(
        "{% load cache %}{% cache 300 card product.shop_id product.pk %}" + BODY + "{% endcache %}"
    )

    def in_scope(call):
        def request():
            with scope(), tenant(shop):
                return call()

        return request

    yield "function", in_scope(lambda: function(pk)), lambda: by_hand(shop, pk)
    yield (
        "fragment",
        in_scope(lambda: ours.render(Context({"product": product}))),
        lambda: theirs.render(Context({"product": product})),
    )


def is_warm(request):
    with loads() as queries:
        request()
    return not queries


def turn(request):
    wall, cpu = perf_counter(), process_time()
    for _ in range(CALLS):
        request()
    return (perf_counter() - wall) / CALLS * 1e6, (process_time() - cpu) / CALLS * 1e6


@pytest.mark.stacks("postgres-redis")
def test_a_lone_call(stack):
    product = Product.objects.get(pk=ProductFactory().pk)
    for name, ours, theirs in workloads(product):
        assert ours() == theirs()
        wait_until(lambda request=ours: is_warm(request))
        turns = [(*turn(ours), *turn(theirs)) for _ in range(TURNS)]
        wall, cpu, their_wall, their_cpu = map(median, zip(*turns, strict=True))
        print(
            f"\n{name}: {wall:.0f} us against {their_wall:.0f} ({their_wall / wall:.2f}x); "
            f"CPU {cpu:.0f} us against {their_cpu:.0f} ({their_cpu / cpu:.2f}x)"
        )
