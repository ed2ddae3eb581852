"""How far each consumer of the outbox has got. ``freshness.consumer`` moves them."""

from django.db import models

from .bookkeeping import OfThisDatabase


class Progress(OfThisDatabase):
    """A consumer's place in this database's outbox, and how its last runs went."""

    #: The columns that a run doesn't store with its progress.
    NOT_THE_RUNS: tuple[str, ...] = ("leased_until",)

    # Which outbox the cursor belongs to. When that changes, the consumer starts again.
    identity = models.CharField(max_length=32, default="")
    cursor = models.BigIntegerField(null=True)
    # The ids of outbox rows that lie after the cursor and have been handled already.
    seen = models.JSONField(default=list)
    # Unix times. One run at a time holds the lease, so that none holds a lock while it calls out.
    leased_until = models.FloatField(default=0)
    retry_at = models.FloatField(default=0)
    last_run = models.FloatField(default=0)
    failures = models.PositiveIntegerField(default=0)
    last_error = models.TextField(default="")
    last_success = models.DateTimeField(null=True)

    class Meta:
        abstract = True
