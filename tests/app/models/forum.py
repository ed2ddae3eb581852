"""A forum for several sites, with every kind of relation. Tests choose which of it is cached."""

from django.contrib.contenttypes.fields import GenericForeignKey, GenericRelation
from django.contrib.contenttypes.models import ContentType
from django.db import models

from testproject.shop.models import Shop


class Forumite(models.Model):
    """Belongs to no shop."""

    name = models.CharField(max_length=20, unique=True)
    karma = models.IntegerField(default=0)
    visits = models.IntegerField(default=0)
    mentor = models.ForeignKey("self", models.SET_NULL, null=True, related_name="pupils")


class Signature(models.Model):
    member = models.OneToOneField(Forumite, models.CASCADE, related_name="signature")
    text = models.CharField(max_length=20)


class Board(models.Model):
    shop = models.ForeignKey(Shop, models.CASCADE, related_name="forum_boards")
    slug = models.CharField(max_length=20)
    is_open = models.BooleanField(default=True)

    class Meta:
        unique_together = [("shop", "slug")]


class Badge(models.Model):
    code = models.CharField(max_length=20, primary_key=True)
    rank = models.IntegerField(default=0)


class Flag(models.Model):
    content_type = models.ForeignKey(ContentType, models.CASCADE)
    object_id = models.IntegerField()
    target = GenericForeignKey()
    weight = models.IntegerField(default=0)


class Topic(models.Model):
    """Its board may be another shop's."""

    shop = models.ForeignKey(Shop, models.CASCADE, related_name="forum_topics")
    board = models.ForeignKey(Board, models.CASCADE, related_name="topics")
    author = models.ForeignKey(Forumite, models.SET_NULL, null=True, related_name="topics")
    title = models.CharField(max_length=20)
    score = models.IntegerField(default=0)
    views = models.IntegerField(default=0)
    double = models.GeneratedField(
        expression=models.F("score") * 2, output_field=models.IntegerField(), db_persist=True
    )
    badges = models.ManyToManyField(Badge, related_name="topics")
    flags = GenericRelation(Flag, related_query_name="topic")


class Poll(Topic):
    votes = models.IntegerField(default=0)


class HotTopic(Topic):
    class Meta:
        proxy = True
        ordering = ["-board__slug", "pk"]


class Reply(models.Model):
    """Reaches its shop only through its topic."""

    topic = models.ForeignKey(Topic, models.CASCADE, related_name="replies")
    author = models.ForeignKey(Forumite, models.CASCADE, related_name="replies")
    #: May lead nowhere.
    quoted = models.ForeignKey(
        Forumite, models.DO_NOTHING, db_constraint=False, related_name="quotes"
    )
    score = models.IntegerField(default=0)


class Newsletter(models.Model):
    id = models.UUIDField(primary_key=True)
    day = models.DateField(unique=True)
    subject = models.CharField(max_length=20)


class Mailing(models.Model):
    pk = models.CompositePrimaryKey("batch", "number")
    batch = models.IntegerField()
    number = models.IntegerField()
    letter = models.ForeignKey(Newsletter, models.CASCADE, related_name="mailings")
    resent = models.ForeignKey(Newsletter, models.CASCADE, to_field="day", related_name="+")
    opened = models.IntegerField(default=0)
