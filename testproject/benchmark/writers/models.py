# ruff: noqa: DJ008
from django.conf import settings
from django.db import models


def contracts():
    from django_cachecontract import CachedList, CachedRow

    terms = {"tenant": "shop", "owner": "catalog", "max_stale": 5}
    return [
        CachedRow(name="by_id", key=["pk"], **terms),
        CachedRow(name="by_sku", key=["sku"], **terms),
        CachedList(name="by_category", key=["category"], **terms),
    ]


class Shop(models.Model):
    pass


class Product(models.Model):
    shop = models.ForeignKey(Shop, models.CASCADE)
    sku = models.CharField(max_length=40)
    name = models.TextField()
    stock = models.IntegerField(default=0)
    category = models.IntegerField(default=0)

    class Meta:
        unique_together = [("shop", "sku")]
        if "django_cachecontract" in settings.INSTALLED_APPS:
            cache_contracts = contracts()
