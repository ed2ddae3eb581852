from django.db import models

from django_cachecontract import CachedList, CachedRow

from ..records import MAX_STALE

TERMS = {"tenant": "tenant", "owner": "soak", "max_stale": MAX_STALE}


class Tenant(models.Model):  # noqa: DJ008
    pass


class Counter(models.Model):  # noqa: DJ008
    """Every tenant has the same numbers. Each committed write adds one to the version."""

    tenant = models.ForeignKey(Tenant, models.CASCADE)
    number = models.IntegerField()
    version = models.IntegerField(default=0)

    class Meta:
        unique_together = [("tenant", "number")]
        cache_contracts = [
            CachedRow(name="by_number", key=["number"], **TERMS),
            CachedList(name="numbered", key=["number"], **TERMS),
        ]
