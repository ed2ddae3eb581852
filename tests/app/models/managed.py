"""Models whose contracts need more than a foreign key to the tenant and a plain manager."""

import django
from django.db import models
from django.db.models.query import ModelIterable
from django.utils.translation import get_language
from django_scopes import ScopedManager

from django_cachecontract import SHARED, CachedList, CachedRow

TERMS = {"tenant": SHARED, "owner": "tests", "max_stale": 30}


class AsSubclass(ModelIterable):
    def __iter__(self):
        for vessel in super().__iter__():
            yield models.QuerySet(Ferry).filter(pk=vessel.pk).first() or vessel


class Subclasses(models.Manager):
    def get_queryset(self):
        rows = super().get_queryset()
        rows._iterable_class = AsSubclass if self.model is Vessel else ModelIterable
        return rows


class WithCrew(models.Manager):
    def get_queryset(self):
        return super().get_queryset().prefetch_related("crew")


class WithPeers(models.Manager):
    def get_queryset(self):
        rows = super().get_queryset()
        return rows.fetch_mode(models.FETCH_PEERS) if django.VERSION >= (6, 1) else rows


class Vessel(models.Model):
    objects = Subclasses()
    with_crew = WithCrew()

    class Meta:
        base_manager_name = "objects"
        cache_contracts = [
            CachedRow(name="by_id", key="pk", **TERMS),
            CachedList(name="crewed", manager="with_crew", **TERMS),
        ]


class Ferry(Vessel):
    seats = models.IntegerField(default=1)


class Logbook(models.Model):
    """No contract or manager reads it."""


class Sailor(models.Model):
    vessel = models.ForeignKey(Vessel, models.CASCADE, related_name="crew")

    objects = WithPeers()

    class Meta:
        cache_contracts = [CachedList(name="all", manager="objects", **TERMS)]


class TranslatedRows(models.QuerySet):
    """Picks a column by the active language, as translation packages do."""

    def _column(self, name):
        in_arabic = (get_language() or "").startswith("ar")
        return name.replace("word", "word_ar", 1) if in_arabic and "word" in name else name

    def filter(self, *conditions, **lookups):
        pairs = [pair for each in conditions for pair in each.children] + [*lookups.items()]
        return super().filter(*[(self._column(name), value) for name, value in pairs])

    def order_by(self, *names):
        return super().order_by(*map(self._column, names))


class Phrase(models.Model):
    word = models.CharField(max_length=20, unique=True)
    word_ar = models.CharField(max_length=20, unique=True)

    objects = TranslatedRows.as_manager()

    class Meta:
        base_manager_name = "objects"
        cache_contracts = [
            CachedRow(name="by_id", key="pk", **TERMS),
            CachedRow(name="by_word", key="word", **TERMS),
            CachedList(name="sorted", order_by="word", **TERMS),
        ]


class Folder(models.Model):
    """Its tenant is a plain column."""

    shop_number = models.IntegerField()
    code = models.CharField(max_length=20)
    views = models.IntegerField(default=0)

    class Meta:
        unique_together = [("shop_number", "code")]
        cache_contracts = [
            CachedRow(
                name="by_code", key="code", defer="views", **TERMS | {"tenant": "shop_number"}
            )
        ]


class Sheet(models.Model):
    folder = models.ForeignKey(Folder, models.CASCADE)
    views = models.IntegerField(default=0)

    objects = ScopedManager(shop="folder__shop_number")

    class Meta:
        cache_contracts = [
            CachedList(
                name="in_folder",
                key="folder",
                select_related="folder",
                defer=["views", "folder__views"],
                **TERMS | {"tenant": "folder__shop_number"},
            )
        ]


class DiaryView(models.Model):
    """A test makes this view."""

    text = models.CharField(max_length=50)

    class Meta:
        managed = False
