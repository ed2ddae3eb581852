from datetime import UTC, datetime

from django.db import models


class Action(models.Model):
    """Something that an operator did to the cache."""

    # Seconds since the epoch.
    time = models.FloatField()
    who = models.CharField(max_length=200)
    # A label, or "*" for every contract.
    contract = models.CharField(max_length=255)
    text = models.TextField()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.text

    @property
    def when(self) -> datetime:
        return datetime.fromtimestamp(self.time, UTC)
