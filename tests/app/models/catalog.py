"""Models that between them use every kind of key, join and field."""

import uuid
from contextvars import ContextVar

import django
from django.db import models
from django.db.models import Count, Exists, F, OuterRef, Q, Sum
from django.db.models.functions import Length
from django.db.models.signals import post_init, pre_save
from django.utils import timezone
from django.utils.translation import get_language

from django_cachecontract import SHARED, CachedList, CachedRow, CachedValue, register

TERMS = {"tenant": "shop", "owner": "tests", "max_stale": 30}
FAR_TERMS = TERMS | {"tenant": "slot__shelf__shop"}


class Brand(models.Model):
    """Has no contract of its own: others join it."""

    name = models.CharField(max_length=50)
    visible = models.BooleanField(default=True)


class Maker(models.Model):
    """Is only filtered by, so its notes are read by no contract."""

    rank = models.IntegerField(default=0)
    trusted = models.BooleanField(default=True)
    notes = models.TextField(default="")


class Label(models.Model):
    name = models.CharField(max_length=50)
    size = models.GeneratedField(
        expression=Length("name"), output_field=models.IntegerField(), db_persist=True
    )


class Shelf(models.Model):
    shop = models.ForeignKey("shop.Shop", models.CASCADE)
    name = models.CharField(max_length=50, default="")


class Recall(models.Model):
    item = models.ForeignKey("Item", models.CASCADE)


class VisibleItems(models.Manager):
    wanted = {"active": True}

    def get_queryset(self):
        return super().get_queryset().filter(**self.wanted).annotate(worth=F("stock") * 2)


class RecentItems(models.Manager):
    def get_queryset(self):
        return super().get_queryset().filter(touched__lte=timezone.now())


class Item(models.Model):
    shop = models.ForeignKey("shop.Shop", models.CASCADE)
    shelf = models.ForeignKey(Shelf, models.SET_NULL, null=True)
    brand = models.ForeignKey(Brand, models.SET_NULL, null=True)
    maker = models.ForeignKey(Maker, models.SET_NULL, null=True)
    labels = models.ManyToManyField(Label)
    code = models.CharField(max_length=20)
    name = models.CharField(max_length=50, default="item")
    slug = models.CharField(max_length=50, default="", blank=True)
    stock = models.IntegerField(default=0)
    active = models.BooleanField(default=True)
    extras = models.JSONField(default=dict, blank=True)
    touched = models.DateTimeField(auto_now=True)
    double = models.GeneratedField(
        expression=F("stock") * 2, output_field=models.IntegerField(), db_persist=True
    )

    objects = models.Manager()
    visible = VisibleItems()
    recent = RecentItems()

    class Meta:
        unique_together = [("shop", "code")]
        cache_contracts = [
            CachedRow(name="by_id", key=["pk"], **TERMS),
            CachedRow(name="by_code", key="code", select_related=["brand"], **TERMS),
            CachedRow(name="on_sale", key=["pk"], manager="visible", **TERMS),
            CachedRow(name="trusted_one", key=["pk"], condition=Q(maker__trusted=True), **TERMS),
            CachedList(name="on_shelf", key=["shelf"], order_by=["code"], limit=3, **TERMS),
            CachedList(name="recent", key=["shelf"], manager="recent", **TERMS),
            CachedList(name="by_double", key=["double"], **TERMS),
            CachedList(name="by_two", key=["shelf", "active"], **TERMS),
            CachedList(
                name="trusted",
                key=["shelf"],
                condition=Q(maker__trusted=True),
                order_by=["maker__rank"],
                **TERMS,
            ),
            CachedList(name="new", key=["shelf"], condition=Q(labels__name="new"), **TERMS),
            CachedValue(
                name="stock",
                key=["shelf"],
                loader=lambda rows: rows.aggregate(n=Sum("stock"))["n"],
                **TERMS,
            ),
            CachedValue(name="first", key=["shelf"], loader=lambda rows: rows.first(), **TERMS),
            CachedValue(
                name="labels",
                key=["pk"],
                depends=[Label],
                loader=lambda rows: sorted(
                    filter(None, rows.values_list("labels__name", flat=True))
                ),
                **TERMS,
            ),
            CachedValue(
                name="shelves",
                key=[],
                depends={Shelf: "shop"},
                loader=lambda rows: dict(
                    rows.exclude(shelf=None).values_list("shelf__name").annotate(n=Count("pk"))
                ),
                **TERMS,
            ),
        ]


def register_subquery_contract():
    """A queryset can't be built while models are loading, so the app calls this when ready."""
    not_recalled = Q(~Exists(Recall.objects.filter(item=OuterRef("pk"))))
    register(Item, CachedList(name="safe", key=["shelf"], condition=not_recalled, **TERMS))


def _fill_slug(instance, **kwargs):
    if instance.name.startswith("slugged"):
        instance.slug = instance.name


pre_save.connect(_fill_slug, sender=Item)


class ItemProxy(Item):
    class Meta:
        proxy = True


class Slot(models.Model):
    """Reaches its tenant through another table."""

    shelf = models.ForeignKey(Shelf, models.CASCADE)
    height = models.IntegerField(default=0)

    class Meta:
        cache_contracts = [
            CachedRow(name="by_id", key=["pk"], **TERMS | {"tenant": "shelf__shop"}),
            CachedList(name="by_height", key=["height"], **TERMS | {"tenant": "shelf__shop"}),
        ]


class Peg(models.Model):
    """Reaches its tenant through two other tables. Its label may not exist."""

    slot = models.ForeignKey(Slot, models.CASCADE)
    label = models.ForeignKey(Label, models.DO_NOTHING, db_constraint=False)

    class Meta:
        cache_contracts = [
            CachedRow(name="by_id", key=["pk"], **FAR_TERMS),
            CachedList(name="labelled", select_related=["label"], **FAR_TERMS),
            CachedList(name="short", condition=Q(label__size=3), **FAR_TERMS),
        ]


class Place(models.Model):
    shop = models.ForeignKey("shop.Shop", models.CASCADE)
    name = models.CharField(max_length=50)

    class Meta:
        cache_contracts = [CachedRow(name="by_id", key=["pk"], **TERMS)]


class Cafe(Place):
    seats = models.IntegerField(default=0)

    class Meta:
        cache_contracts = [
            CachedRow(name="by_id", key=["pk"], **TERMS),
            CachedList(name="by_name", key=["name"], **TERMS),
        ]


class Pair(models.Model):
    pk = models.CompositePrimaryKey("shop", "number")
    shop = models.ForeignKey("shop.Shop", models.CASCADE)
    number = models.IntegerField()
    text = models.CharField(max_length=50, default="")

    class Meta:
        cache_contracts = [CachedRow(name="by_id", key=["pk"], **TERMS)]


class Reversed(models.TextField):
    """Stands for an encrypted field: what is stored isn't what is read."""

    def get_prep_value(self, value):
        return value and value[::-1]

    def from_db_value(self, value, expression, connection):
        return value and value[::-1]


class Sample(models.Model):
    """One of every built-in field."""

    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    big = models.BigIntegerField(null=True)
    binary = models.BinaryField(null=True)
    boolean = models.BooleanField(null=True)
    char = models.CharField(max_length=50, null=True)
    date = models.DateField(null=True)
    datetime = models.DateTimeField(null=True)
    decimal = models.DecimalField(max_digits=12, decimal_places=3, null=True)
    duration = models.DurationField(null=True)
    email = models.EmailField(null=True)
    file = models.FileField(null=True)
    path = models.FilePathField(null=True)
    float = models.FloatField(null=True)
    address = models.GenericIPAddressField(null=True)
    json = models.JSONField(null=True)
    small = models.PositiveSmallIntegerField(null=True)
    slug = models.SlugField(null=True)
    text = models.TextField(null=True)
    time = models.TimeField(null=True)
    url = models.URLField(null=True)
    secret = Reversed(null=True)

    class Meta:
        cache_contracts = [
            CachedRow(name="by_id", key=["pk"], **TERMS | {"tenant": SHARED}),
            *(
                CachedList(name=f"by_{field}", key=[field], **TERMS | {"tenant": SHARED})
                for field in ("boolean", "char", "date", "datetime", "decimal")
            ),
        ]


class Tracked(models.Model):
    """Needs its constructor and its receiver to run, as field trackers do."""

    name = models.CharField(max_length=50)

    class Meta:
        cache_contracts = [CachedRow(name="by_id", key=["pk"], **TERMS | {"tenant": SHARED})]

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.first_name = self.name


post_init.connect(lambda instance, **_: setattr(instance, "seen", True), Tracked, weak=False)


role = ContextVar("role")


class Greeting(models.Model):
    #: Tests choose what the "custom" contract computes.
    loader = None

    class Meta:
        cache_contracts = [
            CachedValue(
                name="personal",
                vary=["user", "locale", lambda: role.get()],
                loader=lambda rows: (get_language(), role.get(), rows.count(), uuid.uuid4()),
                **TERMS | {"tenant": SHARED},
            ),
            CachedValue(
                name="custom",
                loader=lambda rows: Greeting.loader(rows),
                **TERMS | {"tenant": SHARED},
            ),
        ]


class Scrap(models.Model):
    """No contract reads it, and no test ever lists a watch for it."""

    text = models.CharField(max_length=50, default="")


class Diary(models.Model):
    """No contract reads it."""

    text = models.CharField(max_length=50, default="")


if django.VERSION >= (6, 1):

    class Box(models.Model):
        pass

    class Ball(models.Model):
        box = models.ForeignKey(Box, models.DB_CASCADE)

        class Meta:
            cache_contracts = [CachedRow(name="by_id", key=["pk"], **TERMS | {"tenant": SHARED})]

    class Lid(models.Model):
        box = models.ForeignKey(Box, models.DB_SET_NULL, null=True)

        class Meta:
            cache_contracts = [CachedRow(name="by_id", key=["pk"], **TERMS | {"tenant": SHARED})]
