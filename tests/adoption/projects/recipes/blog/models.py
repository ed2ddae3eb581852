from django.contrib.sites.managers import CurrentSiteManager
from django.db import models
from django_scopes import ScopedManager

from django_cachecontract import CachedList, CachedRow

TERMS = {"tenant": "site", "owner": "blog", "max_stale": 5}


class Post(models.Model):
    site = models.ForeignKey("sites.Site", models.CASCADE)
    slug = models.SlugField()
    text = models.TextField()

    objects = ScopedManager(site="site")
    on_site = CurrentSiteManager()

    class Meta:
        unique_together = [("site", "slug")]
        cache_contracts = [CachedRow(name="by_slug", key=["slug"], **TERMS)]


class Secret(models.Model):
    """The tests put its table under row-level security."""

    site = models.ForeignKey("sites.Site", models.CASCADE)
    text = models.TextField()

    class Meta:
        cache_contracts = [
            CachedList(name="unchecked", **TERMS),
            CachedList(name="checked", approved_by="security", **TERMS),
        ]
