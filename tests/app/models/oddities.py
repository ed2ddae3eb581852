from django.db import models
from django.db.models import Q

from django_cachecontract import SHARED, CachedRow, CachedValue

TERMS = {"key": ["pk"], "tenant": SHARED, "owner": "tests", "max_stale": 5}


class Weight(models.Model):
    """Its first column is REAL, which confuses SQLite's RETURNING."""

    grams = models.FloatField()
    number = models.IntegerField(primary_key=True)

    class Meta:
        cache_contracts = [CachedRow(name="by_id", **TERMS)]


class Delivery(models.Model):
    arrived = models.DateTimeField()

    class Meta:
        cache_contracts = [
            CachedValue(
                name="day",
                loader=lambda rows: rows.values_list("arrived__day", flat=True).get(),
                **TERMS,
            ),
            CachedRow(name="on_the_first", condition=Q(arrived__day=1), **TERMS),
        ]


class AnyCaseField(models.CharField):
    def get_lookup(self, lookup_name):
        return super().get_lookup("iexact" if lookup_name == "exact" else lookup_name)


class Member(models.Model):
    """Gets its contract in a process of its own, since SQLite refuses it."""

    handle = AnyCaseField(max_length=20, unique=True)
