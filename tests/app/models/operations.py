"""Models for the operator's tools."""

import django
from django.db import models
from django.db.models import Sum

from django_cachecontract import SHARED, CachedList, CachedRow, CachedValue

TERMS = {"tenant": "shop", "owner": "logistics", "max_stale": 30}
OUTSIDE = {**TERMS, "max_stale": 1, "outside_writers": True}


class Author(models.Model):
    name = models.CharField(max_length=50)


class Essay(models.Model):
    """Has no triggers, so a write that goes past Django leaves its entries wrong."""

    shop = models.ForeignKey("shop.Shop", models.CASCADE)
    author = models.ForeignKey(Author, models.SET_NULL, null=True)
    topic = models.CharField(max_length=50, default="topic")
    text = models.CharField(max_length=50, default="text")
    pages = models.IntegerField(default=1)

    class Meta:
        cache_contracts = [
            CachedRow(name="by_id", key=["pk"], **TERMS),
            CachedRow(name="signed", key=["pk"], select_related=["author"], **TERMS),
            CachedRow(name="hot", key=["pk"], refresh_ahead=True, **TERMS),
            CachedRow(name="prompt", key=["pk"], **TERMS | {"max_stale": 1}),
            CachedRow(name="translated", key=["pk"], vary="locale", **TERMS),
            CachedList(name="on_topic", key=["topic"], limit=10, **TERMS),
            CachedValue(
                name="length",
                key=["topic"],
                loader=lambda rows: rows.aggregate(n=Sum("pages"))["n"],
                **TERMS,
            ),
            CachedValue(name="first", key=["topic"], loader=lambda rows: rows.first(), **TERMS),
        ]


class Depot(models.Model):
    name = models.CharField(max_length=50, default="depot")


class Parcel(models.Model):
    """Other programs write it."""

    shop = models.ForeignKey("shop.Shop", models.CASCADE)
    depot = models.ForeignKey(Depot, models.SET_NULL, null=True)
    code = models.CharField(max_length=50, unique=True)
    route = models.IntegerField(default=1)
    weight = models.IntegerField(default=0)
    token = models.UUIDField(null=True)
    due = models.DateField(null=True)
    fragile = models.BooleanField(default=False)

    class Meta:
        cache_contracts = [
            CachedRow(name="by_id", key=["pk"], select_related=["depot"], **OUTSIDE),
            CachedRow(name="by_code", key=["code"], **OUTSIDE),
            CachedList(name="on_route", key=["route"], limit=5, **OUTSIDE),
            CachedList(name="by_kind", key=["token", "due", "fragile"], limit=5, **OUTSIDE),
        ]


if django.VERSION >= (6, 1):

    class Pallet(models.Model):
        pass

    class Carton(models.Model):
        pallet = models.ForeignKey(Pallet, models.DB_CASCADE)

        class Meta:
            cache_contracts = [CachedRow(name="by_id", key=["pk"], **OUTSIDE | {"tenant": SHARED})]
