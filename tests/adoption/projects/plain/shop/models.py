from django.db import models

from django_cachecontract import SHARED, CachedRow


class Shop(models.Model):
    pass


class Product(models.Model):
    shop = models.ForeignKey(Shop, models.CASCADE)
    name = models.CharField(max_length=50)

    class Meta:
        cache_contracts = [
            CachedRow(name="by_id", key=["pk"], tenant="shop", owner="catalog", max_stale=5),
        ]


class Stock(models.Model):
    """The tests write to it behind Django's back."""

    sold = models.IntegerField(default=0)

    class Meta:
        cache_contracts = [
            CachedRow(
                name="by_id",
                key=["pk"],
                tenant=SHARED,
                owner="warehouse",
                max_stale=5,
                outside_writers=True,
            ),
        ]
