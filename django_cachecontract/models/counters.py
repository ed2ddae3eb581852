"""What buffered counters keep in each database that has counted rows."""

from django.db import models
from django.db.models.functions import Now

from .bookkeeping import OfThisDatabase


class CounterStep(models.Model):
    """An amount that isn't in its column yet. It is data, so ``dumpdata`` includes it."""

    class Problem(models.TextChoices):
        GONE = "gone", "the row is deleted, or another tenant's"
        RANGE = "range", "the column can't hold the total"
        REFUSED = "refused", "the database refused the total"

    counter = models.CharField(max_length=255)
    # The schema, the tenant and the primary key, as JSON.
    address = models.TextField()
    # A digest of the counter and the address, which any database can index and compare exactly.
    digest = models.CharField(max_length=32)
    # In units of the column's last decimal place.
    amount = models.BigIntegerField()
    created = models.DateTimeField(db_default=Now())
    # Why it was set aside. Empty while it waits to be folded.
    problem = models.CharField(max_length=8, choices=Problem, db_default="")

    class Meta:
        default_permissions = ()
        indexes = [models.Index(fields=["digest"], name="cachecontract_steps")]

    def __str__(self) -> str:
        return f"{self.counter} {self.address} {self.amount:+}"


class CounterProgress(OfThisDatabase):
    """One row for each counter. Its lock lets one process at a time move the counter's steps."""

    counter = models.CharField(max_length=255, primary_key=True)
    # Random. It keeps this database's buffer in Redis apart from other databases'.
    nonce = models.CharField(max_length=32)
    # The buffers that were moved from Redis into steps: every id up to this one, and those listed.
    saved_through = models.BigIntegerField(default=0)
    saved_lately = models.CharField(max_length=1000, db_default="")
    # Rises with each transaction that folds, so that a reader can tell if one came between queries.
    folds = models.BigIntegerField(default=0)
    # A Unix time.
    last_fold = models.FloatField(default=0)

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.counter
