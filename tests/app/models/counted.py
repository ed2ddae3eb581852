"""Models for counters and subscribers."""

import uuid

from django.db import models

from django_cachecontract import SHARED, CachedRow
from django_cachecontract.counters.contract import BufferedCounter

TERMS = {"owner": "tests", "max_stale": 600}


class Clip(models.Model):
    shop = models.ForeignKey("shop.Shop", models.CASCADE, related_name="+")
    title = models.CharField(max_length=50, default="")
    views = models.PositiveIntegerField(default=0)
    plays = models.IntegerField(default=0)
    seats = models.IntegerField(null=True)
    tips = models.DecimalField(max_digits=6, decimal_places=2, default=0)

    class Meta:
        constraints = [
            models.CheckConstraint(condition=models.Q(seats__lte=10), name="clip_has_ten_seats")
        ]
        cache_contracts = [
            CachedRow(name="by_id", key=["pk"], tenant="shop", **TERMS),
            BufferedCounter(name="views", field="views", tenant="shop", **TERMS),
            BufferedCounter(name="plays", field="plays", tenant="shop", max_loss=600, **TERMS),
            BufferedCounter(name="seats", field="seats", tenant="shop", **TERMS),
            BufferedCounter(name="tips", field="tips", tenant="shop", **TERMS),
        ]


class Short(Clip):
    class Meta:
        proxy = True


class Hashtag(models.Model):
    text = models.CharField(max_length=50, primary_key=True)
    uses = models.BigIntegerField(default=0)

    class Meta:
        cache_contracts = [BufferedCounter(name="uses", field="uses", tenant=SHARED, **TERMS)]


class Visitor(models.Model):
    address = models.GenericIPAddressField(primary_key=True)
    visits = models.IntegerField(default=0)

    class Meta:
        cache_contracts = [BufferedCounter(name="visits", tenant=SHARED, **TERMS)]


# These have no contract.


class Genre(models.Model):
    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    name = models.CharField(max_length=50, default="")


class Record(models.Model):
    shop = models.ForeignKey("shop.Shop", models.CASCADE, related_name="+")
    title = models.CharField(max_length=50, default="")
    genres = models.ManyToManyField(Genre)


class BoxSet(Record):
    discs = models.IntegerField(default=1)


class Song(models.Model):
    record = models.ForeignKey(Record, models.CASCADE)
    title = models.CharField(max_length=50, default="")
