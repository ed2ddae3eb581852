from django.db import models

from django_cachecontract import SHARED, CachedRow


class Notice(models.Model):
    """Allowed to be so stale that no reader has cause to finish a delivery during a test."""

    text = models.CharField(max_length=50)

    class Meta:
        cache_contracts = [
            CachedRow(
                name="by_id", key=["pk"], tenant=SHARED, owner="tests", max_stale=3600, ttl=3600
            ),
        ]
