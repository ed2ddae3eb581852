"""What the dashboard remembers. Losing any of it affects no read."""

from django.db import models


class Monitor(models.Model):
    """One row, whose lock serialises roll-ups and alerts. The admin's pages hang on this model."""

    id = models.SmallIntegerField(primary_key=True, default=1)
    # Times in these tables are seconds since the epoch.
    checked = models.FloatField(default=0)
    erased = models.FloatField(default=0)

    class Meta:
        verbose_name = verbose_name_plural = "dashboard"
        default_permissions = ()
        permissions = [
            ("view_dashboard", "Can view the cache dashboard"),
            ("control_cache", "Can switch, purge and erase the cache"),
        ]

    def __str__(self) -> str:
        return "cache dashboard"


class Sample(models.Model):
    """What one process counted since its last flush. Processes only insert, so none waits."""

    time = models.FloatField()
    figures = models.TextField()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"sample {self.pk}"


class Bucket(models.Model):
    """The samples of one contract, or of the whole project, added up over ``span`` seconds."""

    span = models.IntegerField()
    contract = models.CharField(max_length=255)
    start = models.BigIntegerField()
    figures = models.TextField()
    # Copied from the figures, so that the database can add up every contract's at once.
    hits = models.BigIntegerField()
    miss = models.BigIntegerField()
    bypass = models.BigIntegerField()
    stale = models.BigIntegerField()
    excused = models.BigIntegerField()
    loaded_keys = models.BigIntegerField()
    load_micros = models.BigIntegerField()
    worst_stale = models.FloatField()

    class Meta:
        default_permissions = ()
        indexes = [models.Index(fields=["span", "contract", "start"], name="cachecontract_buckets")]

    def __str__(self) -> str:
        return f"{self.contract}: {self.span} s from {self.start}"


class QueryShape(models.Model):
    """The SQL of a cached query, without its values. The figures refer to it by its id."""

    id = models.CharField(max_length=16, primary_key=True)
    text = models.TextField()
    seen = models.FloatField()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.text


class RaisedAlert(models.Model):
    """An alert that has been announced and hasn't cleared, so that nobody announces it again."""

    kind = models.CharField(max_length=32)
    subject = models.CharField(max_length=255)
    alert = models.TextField()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"{self.kind} {self.subject}"
