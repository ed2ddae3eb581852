from django.db import models
from django_tenants.models import DomainMixin, TenantMixin

from django_cachecontract import SHARED, CachedRow, CachedValue

TERMS = {"tenant": SHARED, "owner": "platform", "max_stale": 5}


class Customer(TenantMixin):
    pass


class Domain(DomainMixin):
    pass


def with_note(rows):
    from notes.models import Note

    return rows.get().name, Note.cached.by_id.get(1).text


class Plan(models.Model):
    name = models.TextField()

    class Meta:
        cache_contracts = [
            CachedRow(name="by_id", key=["pk"], **TERMS),
            CachedValue(name="with_note", key=["pk"], loader=with_note, **TERMS),
        ]
