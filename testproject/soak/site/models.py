from django.db import models

from django_cachecontract import BufferedCounter, CachedList, CachedQueries, CachedRow

from ..records import MAX_STALE

TERMS = {"tenant": "tenant", "owner": "soak", "max_stale": MAX_STALE}


class Tenant(models.Model):  # noqa: DJ008
    class Meta:
        cache_contracts = [CachedQueries(**TERMS | {"tenant": "pk"})]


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
            CachedQueries(**TERMS),
        ]


class Tally(models.Model):  # noqa: DJ008
    tenant = models.ForeignKey(Tenant, models.CASCADE)
    exact = models.IntegerField(default=0)
    lossy = models.IntegerField(default=0)

    class Meta:
        cache_contracts = [
            BufferedCounter(name="exact", field="exact", **TERMS),
            BufferedCounter(name="lossy", field="lossy", max_loss=1, **TERMS),
            CachedQueries(**TERMS),
        ]


class Account(models.Model):  # noqa: DJ008
    """How many durable adds a transaction made, written in that transaction."""

    tally = models.ForeignKey(Tally, models.CASCADE, db_constraint=False)
    adds = models.IntegerField()
