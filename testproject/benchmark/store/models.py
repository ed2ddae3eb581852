# ruff: noqa: DJ008
import datetime
import uuid
from decimal import Decimal
from functools import partial

from django.conf import settings
from django.db import models
from django.utils import timezone

from . import forum  # noqa: F401


class Shop(models.Model):
    name = models.CharField(max_length=100)


class Category(models.Model):
    shop = models.ForeignKey(Shop, models.CASCADE)
    name = models.CharField(max_length=100)


class Product(models.Model):
    shop = models.ForeignKey(Shop, models.CASCADE)
    category = models.ForeignKey(Category, models.CASCADE)
    sku = models.CharField(max_length=32)
    name = models.CharField(max_length=100)
    description = models.TextField()
    price = models.DecimalField(max_digits=10, decimal_places=2)
    stock = models.IntegerField()
    active = models.BooleanField(default=True)
    updated_at = models.DateTimeField(auto_now=True)


class Note(models.Model):
    """Has no contract."""

    text = models.CharField(max_length=100)


class Datasheet(models.Model):
    """Sixty columns, counting those that are added below."""

    pk = models.CompositePrimaryKey("code", "revision")
    code = models.UUIDField(default=uuid.uuid4)
    revision = models.IntegerField()
    shop = models.ForeignKey(Shop, models.CASCADE)
    title = models.CharField(max_length=100)


def attributes():
    return {"colour": "green", "sizes": [38, 40, 42], "box": {"width": 1.5, "fragile": True}}


COLUMNS = {
    "text": partial(models.CharField, max_length=100, default="Stainless steel, brushed"),
    "count": partial(models.IntegerField, default=123_456),
    "flag": partial(models.BooleanField, default=True),
    "amount": partial(models.DecimalField, max_digits=8, decimal_places=2, default=Decimal("9.95")),
    "moment": partial(models.DateTimeField, default=timezone.now),
    "day": partial(models.DateField, default=datetime.date(2024, 2, 29)),
    "uuid": partial(models.UUIDField, default=uuid.uuid4),
    "json": partial(models.JSONField, default=attributes),
}
for kind, column in COLUMNS.items():
    for number in range(7):
        Datasheet.add_to_class(f"{kind}_{number}", column())


def extra_model(number):
    fields = {
        "shop": models.ForeignKey(Shop, models.CASCADE),
        "group": models.IntegerField(),
        "name": models.CharField(max_length=100),
    }
    return type(f"Extra{number}", (models.Model,), {"__module__": __name__, **fields})


# The bulk of a large project, for timing its start-up.
EXTRAS = [extra_model(number) for number in range(settings.EXTRA_MODELS)]
