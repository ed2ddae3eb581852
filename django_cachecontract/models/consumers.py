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


class Subscription(Progress):
    """How far one subscriber has been told of this database's changes."""

    NOT_THE_RUNS = (*Progress.NOT_THE_RUNS, "paused", "resends_asked")

    name = models.CharField(max_length=100, primary_key=True)
    paused = models.BooleanField(default=False)
    # Two numbers, so that a request made during a run isn't overwritten by it.
    resends_asked = models.PositiveIntegerField(default=0)
    resends_done = models.PositiveIntegerField(default=0)

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.name
