"""The last release knows nothing of sparing columns, and may run beside this one."""

from functools import partial

import pytest

from testproject.shop.models import Product
from tests.harness import wait_until
from tests.harness.crowds import configure
from tests.harness.factories import ProductFactory
from tests.planning.forum import from_cache


def rename_product(pk, name):
    from testproject.shop.models import Product

    Product.objects.filter(pk=pk).update(name=name)


def name_by_contract(shop, sku):
    from django_cachecontract import tenant
    from testproject.shop.models import Product
    from tests.harness import loads

    with tenant(shop), loads() as seen:
        return Product.cached.by_sku.get(sku).name, not seen


@pytest.mark.stacks("sqlite-embedded", "postgres-redis")
def test_this_release_and_the_last_invalidate_for_each_other(stack):
    configure(stack, QUERIES={"shop.Product": {"owner": "shop", "max_stale": 1, "ttl": 3600}})
    product = ProductFactory(name="first")
    name = Product.objects.values_list("name", flat=True)
    ours, theirs = (
        partial(name.get, pk=product.pk),
        (name_by_contract, product.shop_id, product.sku),
    )
    old = stack.released_process(settings={"CACHECONTRACT": {}})
    wait_until(lambda: from_cache(ours)[1] and old.call(*theirs)[1])

    old.call(rename_product, product.pk, "second")
    wait_until(lambda: from_cache(ours) == ("second", True) and old.call(*theirs)[1])
    rename_product(product.pk, "third")

    wait_until(lambda: old.call(*theirs)[0] == "third")
