from django.core.cache import cache
from django.db import transaction
from django.db.models.signals import post_delete, post_save

from ..store.models import Product
from .orm import Orm


def cache_aside(key, load, *args):
    value = cache.get(key)
    if value is None:
        value = load(*args)
        cache.set(key, value)
    return value


def invalidate(instance, **kwargs):
    keys = [
        f"product:{instance.shop_id}:{instance.pk}",
        f"joined:{instance.shop_id}:{instance.pk}",
        f"category:{instance.shop_id}:{instance.category_id}",
    ]
    transaction.on_commit(lambda: cache.delete_many(keys))


class HandWritten(Orm):
    """Cache-aside on django-redis, as teams usually write it: with no guard against races."""

    def __init__(self):
        super().__init__()
        post_save.connect(invalidate, Product)
        post_delete.connect(invalidate, Product)

    def product(self, shop, pk):
        return cache_aside(f"product:{shop}:{pk}", super().product, shop, pk)

    async def aproduct(self, shop, pk):
        key = f"product:{shop}:{pk}"
        product = await cache.aget(key)
        if product is None:
            product = await super().aproduct(shop, pk)
            await cache.aset(key, product)
        return product

    def products(self, shop, pks):
        hits = cache.get_many([f"product:{shop}:{pk}" for pk in pks])
        found = {product.pk: product for product in hits.values()}
        if missing := [pk for pk in pks if pk not in found]:
            loaded = super().products(shop, missing)
            cache.set_many({f"product:{shop}:{pk}": product for pk, product in loaded.items()})
            found |= loaded
        return found

    def in_category(self, shop, category):
        return cache_aside(f"category:{shop}:{category}", super().in_category, shop, category)

    def with_category(self, shop, pk):
        return cache_aside(f"joined:{shop}:{pk}", super().with_category, shop, pk)

    def datasheet(self, shop, key):
        return cache_aside(f"datasheet:{shop}:{key[0]}:{key[1]}", super().datasheet, shop, key)
