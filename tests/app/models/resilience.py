"""Models for the tests of a cold, hot or missing cache."""

import uuid

from django.db import models

from django_cachecontract import SHARED, CachedList, CachedRow, CachedValue

TERMS = {"tenant": "shop", "owner": "tests", "max_stale": 300, "ttl": 3600}


def bin_label(rows):
    """Reads another contract."""
    return [Spare.cached.by_id.get(pk).name for pk in rows.values_list("pk", flat=True)]


def depth(rows):
    """Reads its own contract: a spare's bin is the key of its parent."""
    parent = rows.get().bin
    return 1 + Spare.cached.depth.get(parent) if parent else 0


def first_name(rows):
    return rows.get().name


class Spare(models.Model):
    shop = models.ForeignKey("shop.Shop", models.CASCADE)
    code = models.CharField(max_length=40)
    name = models.TextField(default="old")
    bin = models.BigIntegerField(default=0)

    class Meta:
        unique_together = [("shop", "code")]
        cache_contracts = [
            CachedRow(name="by_id", key="pk", **TERMS),
            CachedRow(name="small", key="pk", max_bytes=200, **TERMS),
            CachedRow(name="eager", key="pk", stale_while_revalidate=True, **TERMS),
            CachedRow(name="sturdy", key="pk", stale_if_error=True, **TERMS),
            CachedRow(name="by_code", key="code", existence_filter=True, **TERMS),
            CachedList(name="in_bin", key="bin", **TERMS),
            CachedValue(name="label", key="bin", loader=bin_label, stale_if_error=True, **TERMS),
            CachedValue(name="depth", key="pk", loader=depth, **TERMS),
            CachedValue(name="name", key="pk", loader=first_name, **TERMS),
            CachedValue(name="hot", key="pk", loader=first_name, refresh_ahead=True, **TERMS),
        ]


class Quote(models.Model):
    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    shop = models.ForeignKey("shop.Shop", models.CASCADE)
    day = models.DateField(default="2030-01-01")
    symbol = models.CharField(max_length=20)
    price = models.IntegerField(default=1)

    class Meta:
        unique_together = [("shop", "symbol", "day")]
        cache_contracts = [
            CachedRow(name="by_id", key="pk", write_through=True, **TERMS),
            CachedRow(name="by_day", key=["symbol", "day"], write_through=True, **TERMS),
        ]


class QuoteNote(models.Model):
    """Reaches its tenant through a join."""

    quote = models.ForeignKey(Quote, models.CASCADE)
    text = models.TextField(default="old")

    class Meta:
        cache_contracts = [
            CachedRow(
                name="by_id",
                key="pk",
                write_through=True,
                existence_filter=True,
                **TERMS | {"tenant": "quote__shop"},
            )
        ]


class ReversedField(models.CharField):
    """Stores something other than its value, as an encrypted field does."""

    def get_prep_value(self, value):
        return super().get_prep_value(value)[::-1]

    def from_db_value(self, value, expression, connection):
        return value[::-1]


class Tariff(models.Model):
    shop = models.ForeignKey("shop.Shop", models.CASCADE)
    code = ReversedField(max_length=20, unique=True)
    weight = models.DecimalField(max_digits=6, decimal_places=1, unique=True)
    price = models.IntegerField(default=1)

    class Meta:
        cache_contracts = [
            CachedRow(name="by_id", key="pk", **TERMS),
            CachedRow(
                name="by_code", key="code", write_through=True, existence_filter=True, **TERMS
            ),
            CachedRow(name="by_weight", key="weight", write_through=True, **TERMS),
        ]


class FirmTariff(Tariff):
    """Has most of its columns in its parent's table."""

    class Meta:
        cache_contracts = [CachedRow(name="firm", key="pk", write_through=True, **TERMS)]


class Band(models.Model):
    """A decimal has many spellings, so a write names only its tenant."""

    shop = models.ForeignKey("shop.Shop", models.CASCADE)
    weight = models.DecimalField(max_digits=6, decimal_places=1, unique=True)
    price = models.IntegerField(default=1)

    class Meta:
        cache_contracts = [CachedRow(name="by_weight", key="weight", write_through=True, **TERMS)]


class Datasheet(models.Model):
    """Wide, with fields that convert their values."""

    serial = models.UUIDField(default=uuid.uuid4)
    made = models.DateTimeField(auto_now_add=True)
    facts = models.JSONField(default=dict)
    parent = models.ForeignKey("self", models.SET_NULL, null=True)

    class Meta:
        cache_contracts = [
            CachedRow(name="by_id", key="pk", **TERMS | {"tenant": SHARED}),
            CachedRow(
                name="joined", key="pk", select_related="parent", **TERMS | {"tenant": SHARED}
            ),
        ]


for number in range(10):
    Datasheet.add_to_class(f"text{number}", models.TextField(default=f"some text {number}"))
    Datasheet.add_to_class(f"count{number}", models.IntegerField(default=1000 + number))
    Datasheet.add_to_class(
        f"cost{number}", models.DecimalField(max_digits=8, decimal_places=2, default=12.5)
    )
