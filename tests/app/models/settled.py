"""Slow-moving data, whose contracts skip most freshness checks."""

from django.db import models

from django_cachecontract import CachedList, CachedRow, CachedValue

TERMS = {"tenant": "shop", "owner": "tests", "max_stale": 300, "ttl": 3600}
CHECK_EVERY = 60


def through_lazy(rows):
    return Banner.cached.lazy.get(rows.values_list("pk", flat=True).get()).text


class Banner(models.Model):
    shop = models.ForeignKey("shop.Shop", models.CASCADE)
    text = models.TextField(default="old")

    class Meta:
        cache_contracts = [
            CachedRow(name="lazy", key="pk", check_every=CHECK_EVERY, **TERMS),
            CachedRow(name="prompt", key="pk", **TERMS),
            CachedValue(name="outer", key="pk", loader=through_lazy, **TERMS),
            CachedList(name="personal", key="text", vary="user", **TERMS),
        ]
