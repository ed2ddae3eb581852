from django.db import models

from django_cachecontract import SHARED, CachedRow

TERMS = {"key": ["pk"], "tenant": SHARED, "owner": "tests", "max_stale": 5}


class Weight(models.Model):
    """Its first column is REAL, which confuses SQLite's RETURNING."""

    grams = models.FloatField()
    number = models.IntegerField(primary_key=True)

    class Meta:
        cache_contracts = [CachedRow(name="by_id", **TERMS)]


class WeightView(models.Model):
    number = models.IntegerField(primary_key=True)
    grams = models.FloatField()

    class Meta:
        managed = False
        cache_contracts = [
            CachedRow(name="blind", **TERMS),
            CachedRow(name="informed", depends=[Weight], **TERMS),
        ]
