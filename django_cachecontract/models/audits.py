from django.db import models

from .bookkeeping import OfThisDatabase


class Audit(OfThisDatabase):
    """A contract's latest audit. Each process that takes part adds what it found."""

    contract = models.CharField(max_length=255, primary_key=True)
    # Random for each audit, so that a process takes part once.
    run = models.BigIntegerField()
    when = models.DateTimeField()
    checked = models.PositiveIntegerField(default=0)
    wrong = models.PositiveIntegerField(default=0)
    # The names of the fields that differed, never their values.
    fields = models.JSONField(default=list)

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"{self.contract}: {self.checked} checked, {self.wrong} wrong"
