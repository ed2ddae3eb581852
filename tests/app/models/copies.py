from django.db import models

from django_cachecontract import SHARED, CachedRow, CachedValue

TERMS = {"tenant": SHARED, "owner": "tests", "max_stale": 30}


class Invoice(models.Model):
    quantity = models.IntegerField(default=0)
    price = models.DecimalField(max_digits=6, decimal_places=2, default=0)
    note = models.TextField(default="")

    class Meta:
        cache_contracts = [
            CachedRow(name="by_id", key=["pk"], **TERMS),
            CachedValue(name="brief", loader=lambda rows: rows.defer("note").first(), **TERMS),
        ]


class Careless(models.Model):
    """Its save() writes every column, whatever the caller asked for."""

    left = models.IntegerField(default=0)
    right = models.IntegerField(default=0)

    class Meta:
        cache_contracts = [CachedRow(name="by_id", key=["pk"], **TERMS)]

    def save(self, **kwargs):
        super().save()
