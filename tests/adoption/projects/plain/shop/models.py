from django.db import models

from django_cachecontract import CachedRow


class Shop(models.Model):
    pass


class Product(models.Model):
    shop = models.ForeignKey(Shop, models.CASCADE)
    name = models.CharField(max_length=50)

    class Meta:
        cache_contracts = [
            CachedRow(name="by_id", key=["pk"], tenant="shop", owner="catalog", max_stale=5),
        ]
