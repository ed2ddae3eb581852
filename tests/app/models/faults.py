from django.db import models

from django_cachecontract import CachedList, CachedRow, CachedValue

TERMS = {"tenant": "shop", "owner": "tests", "max_stale": 1, "ttl": 3600, "negative_ttl": 3600}


class Queue(models.Model):
    name = models.CharField(max_length=50)


class Ticket(models.Model):
    """Its entries never expire during a test, so only an invalidation can replace one."""

    shop = models.ForeignKey("shop.Shop", models.CASCADE)
    lane = models.IntegerField(default=0)
    code = models.CharField(max_length=20, default="")
    text = models.CharField(max_length=50)

    class Meta:
        cache_contracts = [
            CachedRow(name="by_id", key=["pk"], **TERMS),
            CachedList(name="in_lane", key=["lane"], **TERMS),
            CachedList(name="coded", key=["code"], **TERMS),
            # For tests that must wait out the bound many times.
            CachedRow(name="brief", key=["pk"], **TERMS | {"max_stale": 0.2}),
            # No reader has cause to drain for this one, so what it shows was delivered.
            CachedRow(name="patient", key=["pk"], **TERMS | {"max_stale": 3600}),
            CachedValue(
                name="queues",
                key=[],
                depends=[Queue],
                loader=lambda rows: sorted(Queue.objects.values_list("name", flat=True)),
                **TERMS,
            ),
        ]


class Memo(models.Model):
    """Has a contract only in the newer of two releases."""

    text = models.CharField(max_length=50)
