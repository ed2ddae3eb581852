"""A small site that has declared nothing, for the advisor."""

from django.db import models


class Writer(models.Model):
    name = models.CharField(max_length=50)


class Novel(models.Model):
    shop = models.ForeignKey("shop.Shop", models.CASCADE)
    writer = models.ForeignKey(Writer, models.CASCADE, related_name="novels")
    title = models.CharField(max_length=50)


class Visit(models.Model):
    """Is written between any two reads."""


class Search(models.Model):
    """Is never asked for the same text twice."""

    text = models.CharField(max_length=50)
