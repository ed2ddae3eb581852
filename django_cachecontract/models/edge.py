from django.db import models

from .consumers import Progress


class EdgeQueue(Progress):
    """How far the CDN has been told of this database's changes, in one row."""

    id = models.SmallIntegerField(primary_key=True, default=1)
    # Dependency keys in hex: those to purge, and those to purge once more, each with its time.
    waiting = models.JSONField(default=list)
    repeats = models.JSONField(default=dict)

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"{len(self.waiting)} purges waiting"
