"""A model with a contract for each kind of page."""

from django.db import models

from django_cachecontract import SHARED, CachedList, CachedRow, CachedValue

TERMS = {"key": ["pk"], "tenant": "shop", "owner": "tests", "max_stale": 60}
ANYONES = TERMS | {"tenant": SHARED}


class Leaflet(models.Model):
    shop = models.ForeignKey("shop.Shop", models.CASCADE)
    text = models.CharField(max_length=50)
    poster = models.ForeignKey("Poster", models.SET_NULL, null=True)

    class Meta:
        cache_contracts = [
            CachedRow(name="plain", **TERMS),
            CachedRow(name="joined", select_related=["poster"], **TERMS),
            CachedRow(name="brief", **TERMS | {"max_stale": 4}),
            CachedRow(name="short_lived", ttl=10, **TERMS),
            CachedRow(name="lenient", stale_if_error=True, stale_while_revalidate=True, **TERMS),
            CachedRow(name="translated", vary="locale", **TERMS),
            CachedRow(name="personal", vary="user", **TERMS),
            CachedRow(name="secret", sensitive=True, approved_by="tests", **TERMS),
            CachedList(name="by_text", **TERMS | {"key": ["text"]}),
            CachedList(
                name="secret_by_text",
                sensitive=True,
                approved_by="tests",
                **TERMS | {"key": ["text"]},
            ),
            CachedValue(name="counted", loader=lambda rows: rows.count(), **TERMS),
        ]


class Poster(models.Model):
    text = models.CharField(max_length=50)

    class Meta:
        cache_contracts = [
            CachedRow(name="shared", **ANYONES),
            CachedRow(name="shared_translated", vary="locale", **ANYONES),
            CachedRow(name="shared_personal", vary="user", **ANYONES),
            CachedRow(name="shared_by_plan", vary=lambda: "gold", **ANYONES),
            CachedRow(name="shared_secret", sensitive=True, approved_by="tests", **ANYONES),
        ]
