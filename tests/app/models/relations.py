"""Each kind of relation that can be filled from a contract."""

from django.db import models

from django_cachecontract import SHARED, CachedList, CachedRow

TERMS = {"tenant": SHARED, "owner": "tests", "max_stale": 30}


class Country(models.Model):
    code = models.CharField(max_length=2, unique=True)

    class Meta:
        cache_contracts = [CachedRow(name="by_code", key=["code"], **TERMS)]


class Town(models.Model):
    country = models.ForeignKey(Country, models.CASCADE, to_field="code", null=True)

    class Meta:
        cache_contracts = [CachedList(name="in_country", key=["country"], **TERMS)]


class Anthem(models.Model):
    country = models.OneToOneField(Country, models.CASCADE)

    class Meta:
        cache_contracts = [CachedRow(name="of_country", key=["country"], **TERMS)]


class StandingManager(models.Manager):
    def get_queryset(self):
        return super().get_queryset().filter(fallen=False)


class Tower(models.Model):
    country = models.ForeignKey(Country, models.CASCADE)
    fallen = models.BooleanField(default=False)

    objects = StandingManager()

    class Meta:
        cache_contracts = [CachedList(name="in_country", key=["country"], **TERMS)]
