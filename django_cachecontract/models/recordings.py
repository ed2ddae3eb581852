"""What the advisor has recorded. It holds no parameter value and no row's data."""

from django.db import models


class Recording(models.Model):
    """A stretch of time in which every process reports its reads and writes."""

    # Seconds since the epoch.
    start = models.FloatField()
    end = models.FloatField()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"recording {self.pk}"


class RecordingPart(models.Model):
    """What one process has seen of a recording so far."""

    # Random for each process.
    id = models.BigIntegerField(primary_key=True)
    recording = models.BigIntegerField()
    traffic = models.TextField()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"part of recording {self.recording}"
