from django.db import models

from django_cachecontract import CachedRow


class Gauge(models.Model):
    """For the monitoring tests."""

    shop = models.ForeignKey("shop.Shop", models.CASCADE)
    serial = models.CharField(max_length=40)
    reading = models.IntegerField(default=0)

    class Meta:
        unique_together = [("shop", "serial")]
        cache_contracts = [
            CachedRow(
                name="by_serial",
                key=["serial"],
                tenant="shop",
                owner="<b>metering</b>",
                max_stale=300,
                hit_rate_target=0.9,
                stale_if_error=True,
            ),
        ]
