from django_cachecontract import bypass, tenant
from django_cachecontract.counters.folding import When
from django_cachecontract.operations import draining
from tests.app.models.counted import Clip


def fold():
    return draining.fold(When.NOW)


def column(clip, name="views"):
    return Clip.objects.values_list(name, flat=True).get(pk=clip.pk)


def total(clip, name="views"):
    """As the database and Redis have it now."""
    with bypass(), tenant(clip.shop_id):
        return getattr(Clip.cached, name).get(clip.pk)


def add(clip, name="views", times=1):
    with tenant(clip.shop_id):
        for _ in range(times):
            getattr(Clip.cached, name).add(clip.pk)
