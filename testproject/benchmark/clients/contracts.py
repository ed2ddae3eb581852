import os
from collections import Counter

from django.db import connection
from django.db.models import Q

from django_cachecontract import CachedList, CachedRow, register, scope, tenant
from django_cachecontract.tasks import drain_outbox

from ..store.models import EXTRAS, Datasheet, Product
from .orm import Orm


class Contracts(Orm):
    """This package. Contracts are registered here, as the other systems share the models."""

    scope = staticmethod(scope)
    tenant = staticmethod(tenant)
    # The tallies are no public name, so another commit may not have them.
    counts_tiers = not os.environ.get("BENCHMARK_CHECKOUT")

    def __init__(self):
        super().__init__()
        register(
            Product,
            CachedRow(name="by_id", key=["pk"], tenant="shop"),
            CachedRow(name="with_category", key=["pk"], tenant="shop", select_related=["category"]),
            CachedList(
                name="in_category",
                key=["category"],
                tenant="shop",
                condition=Q(active=True),
                order_by=["name"],
                limit=50,
            ),
        )
        register(Datasheet, CachedRow(name="by_code", key=["code", "revision"], tenant="shop"))
        for model in EXTRAS:
            register(
                model,
                CachedRow(name="by_id", key=["pk"], tenant="shop"),
                CachedList(name="grouped", key=["group"], tenant="shop", order_by=["pk"], limit=50),
            )

    def product(self, shop, pk):
        return Product.cached.by_id.get(pk)

    async def aproduct(self, shop, pk):
        return await Product.cached.by_id.aget(pk)

    def products(self, shop, pks):
        return Product.cached.by_id.get_many(pks)

    def in_category(self, shop, category):
        return Product.cached.in_category.get(category)

    def with_category(self, shop, pk):
        return Product.cached.with_category.get(pk)

    def datasheet(self, shop, key):
        return Datasheet.cached.by_code.get(*key)

    def forget(self):
        super().forget()
        # Embedded mode has no Redis to empty. A raw write invalidates its whole table.
        with connection.cursor() as cursor:
            cursor.execute("UPDATE store_product SET stock = stock WHERE false")

    def background_work(self):
        drain_outbox()

    def tiers(self):
        from django_cachecontract import tallies

        totals = tallies.totals()
        return Counter({tier: totals[tier] for tier in tallies.OUTCOMES})
