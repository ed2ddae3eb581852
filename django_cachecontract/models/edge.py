from django.db import models

from .bookkeeping import OfThisDatabase


class EdgeQueue(OfThisDatabase):
    """How far the CDN has been told of this database's changes, in one row."""

    id = models.SmallIntegerField(primary_key=True, default=1)
    # The place in the outbox, and the database whose outbox that is.
    identity = models.CharField(max_length=32, default="")
    cursor = models.BigIntegerField(null=True)
    seen = models.JSONField(default=list)
    # Names in hex: those to purge, and those to purge once more, each with the time to do it.
    waiting = models.JSONField(default=list)
    repeats = models.JSONField(default=dict)
    # Unix times. One run at a time holds the lease, so that none holds a lock while it calls out.
    leased_until = models.FloatField(default=0)
    retry_at = models.FloatField(default=0)
    last_run = models.FloatField(default=0)
    failures = models.PositiveIntegerField(default=0)
    last_error = models.TextField(default="")
    last_success = models.DateTimeField(null=True)

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"{len(self.waiting)} purges waiting"
