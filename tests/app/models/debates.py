"""Plain models, with no contracts, for tests that set ``CACHECONTRACT["QUERIES"]``."""

import uuid
from contextvars import ContextVar

from django.contrib.contenttypes.fields import GenericForeignKey, GenericRelation
from django.contrib.contenttypes.models import ContentType
from django.db import models
from django.utils import timezone

from testproject.shop.models import Shop

#: Stands for anything that code may consult while a query is compiled or converted.
ambient = ContextVar("ambient", default="")


class PrefixedField(models.CharField):
    def get_db_prep_value(self, value, connection, prepared=False):
        return value and ambient.get() + value

    def from_db_value(self, value, expression, connection):
        return value and ambient.get() + value


class Chamber(models.Model):
    shop = models.ForeignKey(Shop, models.CASCADE, related_name="+")
    name = models.CharField(max_length=50, unique=True)


class Scribe(models.Model):
    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    name = models.CharField(max_length=50)
    motto = PrefixedField(max_length=50, default="")


class Seal(models.Model):
    scribe = models.OneToOneField(Scribe, models.CASCADE)
    text = models.CharField(max_length=50)


class Keyword(models.Model):
    word = models.CharField(max_length=50)

    class Meta:
        ordering = ["word"]


class Bookmark(models.Model):
    content_type = models.ForeignKey(ContentType, models.CASCADE, related_name="+")
    object_id = models.BigIntegerField()
    target = GenericForeignKey()


class Debate(models.Model):
    chamber = models.ForeignKey(Chamber, models.CASCADE, related_name="debates")
    scribe = models.ForeignKey(Scribe, models.SET_NULL, null=True, related_name="debates")
    title = models.CharField(max_length=50)
    views = models.IntegerField(default=0)
    rating = models.DecimalField(max_digits=4, decimal_places=2, default=1)
    details = models.JSONField(default=dict)
    created = models.DateTimeField(default=timezone.now)
    keywords = models.ManyToManyField(Keyword, related_name="debates")
    bookmarks = GenericRelation(Bookmark)

    class Meta:
        ordering = ["pk"]

    def __str__(self):
        return self.title


class StickyDebate(Debate):
    class Meta:
        proxy = True


class Survey(Debate):
    question = models.CharField(max_length=50)


class Moderation(models.Model):
    """Left out of ``QUERIES``."""

    debate = models.ForeignKey(Debate, models.CASCADE, related_name="moderations")
