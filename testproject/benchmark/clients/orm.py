from collections import Counter
from contextlib import nullcontext

from django.conf import settings
from redis import Redis

from ..store.models import Datasheet, Product


class Orm:
    """Ordinary querysets. The ORM caches need nothing else."""

    scope = tenant = nullcontext
    counts_tiers = False

    def __init__(self):
        self.redis = Redis.from_url(settings.REDIS_URL)

    def product(self, shop, pk):
        return Product.objects.get(shop=shop, pk=pk)

    async def aproduct(self, shop, pk):
        return await Product.objects.aget(shop=shop, pk=pk)

    def products(self, shop, pks):
        return Product.objects.filter(shop=shop).in_bulk(pks)

    def in_category(self, shop, category):
        rows = Product.objects.filter(shop=shop, category=category, active=True)
        return list(rows.order_by("name")[:50])

    def with_category(self, shop, pk):
        return Product.objects.select_related("category").get(shop=shop, pk=pk)

    def datasheet(self, shop, key):
        return Datasheet.objects.get(shop=shop, pk=key)

    def update(self, rows, **values):
        return rows.update(**values)

    def forget(self):
        """Leave nothing cached."""
        self.redis.flushdb()

    def background_work(self):
        """Do what the system runs periodically, outside requests."""

    def tiers(self):
        """Count the reads so far by where their answers came from."""
        return Counter()
