from django.db import models

from .consumers import Progress


class EdgeQueue(Progress):
    """How far the CDN has been told of this database's changes, in one row."""

    id = models.SmallIntegerField(primary_key=True, default=1)
    # Dependency keys in hex: those to purge, and those to purge once more, each with its time.
    waiting = models.JSONField(default=list)
    repeats = models.JSONField(default=dict)
    # The tags that purge every page made under this SECRET_KEY and under earlier ones.
    catch_alls = models.JSONField(null=True)

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"{len(self.waiting)} purges waiting"
