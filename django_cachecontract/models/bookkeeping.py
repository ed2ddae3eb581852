"""The tables that keep caches right. Every database with cached models has its own."""

from typing import Any, ClassVar, Self

from django.db import models
from django.db.models.functions import Now

#: The batch of an outbox row that no drain has numbered yet. It sorts after every real batch.
UNNUMBERED = 2**62


class _Nothing(models.Manager[Any]):
    def get_queryset(self) -> models.QuerySet[Any]:
        return super().get_queryset().none()


class OfThisDatabase(models.Model):
    """Rows that mean nothing in another database, so that ``dumpdata`` must leave them out."""

    dumped = _Nothing()  # The first manager is the default one.
    objects: ClassVar[models.Manager[Self]] = models.Manager()

    class Meta:
        abstract = True


class Outbox(OfThisDatabase):
    """A change, written in the transaction that made it and kept for a while after delivery."""

    # Random, so that it never repeats after a restore. Negative when a trigger wrote the row.
    mark = models.BigIntegerField(primary_key=True)
    batch = models.BigIntegerField(db_default=UNNUMBERED, db_index=True)
    payload = models.TextField()
    created = models.DateTimeField(db_default=Now())
    numbered = models.DateTimeField(null=True)

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"change {self.mark}"


class Log(OfThisDatabase):
    """The outbox's extent, in one row. Its lock serialises numbering and pruning."""

    id = models.SmallIntegerField(primary_key=True, default=1)
    nonce = models.CharField(max_length=32)
    # Batch numbers rise by random steps, so a restored database won't issue the same ones again.
    last_batch = models.BigIntegerField()
    pruned_through = models.BigIntegerField()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"batches {self.pruned_through} to {self.last_batch}"


class ListedWatch(OfThisDatabase):
    """A dependency that some release has, so that the others invalidate it too."""

    digest = models.CharField(max_length=16, unique=True)
    definition = models.TextField()
    listed = models.DateTimeField(null=True)

    class Meta:
        db_table = "cachecontract_watch"
        default_permissions = ()

    def __str__(self) -> str:
        return self.definition


class Switch(models.Model):
    """An operator's choice for one contract, or for all of them."""

    ALL = "*"

    class Mode(models.TextChoices):
        ON = "on"
        OFF = "off"
        SHADOW = "shadow"

    contract = models.CharField(max_length=255, primary_key=True)
    mode = models.CharField(max_length=8, choices=Mode, default=Mode.ON)
    # The share of tenants that the mode applies to. The others read the database.
    percent = models.PositiveSmallIntegerField(default=100)
    # Random on each change: processes notice changes by the column's sum.
    revision = models.BigIntegerField()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"{self.contract}: {self.mode}, {self.percent}%"
