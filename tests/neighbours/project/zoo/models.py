from concurrency.fields import AutoIncVersionField
from django.db import models
from django_scopes import ScopedManager
from djmoney.models.fields import MoneyField
from model_utils import FieldTracker
from mptt.models import MPTTModel, TreeForeignKey
from parler.models import TranslatableModel, TranslatedFields
from polymorphic.models import PolymorphicModel
from simple_history.models import HistoricalRecords

from django_cachecontract import SHARED, CachedRow


def by_id(**terms):
    return [CachedRow(name="by_id", key=["pk"], **{"tenant": SHARED, **terms})]


class Ticket(models.Model):
    price = MoneyField(max_digits=9, decimal_places=2, default_currency="USD")

    class Meta:
        cache_contracts = by_id()


class Stock(models.Model):
    bales = models.IntegerField(default=100)
    version = AutoIncVersionField()

    class Meta:
        cache_contracts = by_id()


class Taxon(MPTTModel):
    name = models.CharField(max_length=20)
    parent = TreeForeignKey("self", models.CASCADE, null=True)

    class Meta:
        cache_contracts = by_id()


class Animal(PolymorphicModel):
    name = models.CharField(max_length=20)

    class Meta:
        cache_contracts = by_id(manager="objects")


class Bird(Animal):
    span = models.IntegerField(default=1)


class Cage(models.Model):
    size = models.IntegerField(default=1)
    colour = models.CharField(max_length=20, default="grey")
    history = HistoricalRecords()
    tracker = FieldTracker()

    class Meta:
        cache_contracts = by_id()


class Sign(models.Model):
    text = models.CharField(max_length=20)

    class Meta:
        cache_contracts = by_id()


class Leaflet(TranslatableModel):
    translations = TranslatedFields(title=models.CharField(max_length=20))

    class Meta:
        cache_contracts = by_id()


class Keeper(models.Model):
    pass


class Shift(models.Model):
    keeper = models.ForeignKey(Keeper, models.CASCADE)
    hours = models.IntegerField(default=8)
    objects = ScopedManager(keeper="keeper")

    class Meta:
        cache_contracts = by_id(tenant="keeper")
