from datetime import UTC, datetime

import pytest
from django.utils import timezone

from django_cachecontract import scope
from tests.app.models.oddities import Delivery

pytestmark = pytest.mark.stacks("sqlite-embedded", "postgres-redis")


@pytest.fixture
def pks(stack, settings):
    settings.TIME_ZONE = "UTC"
    late = datetime(2026, 5, 1, 23, tzinfo=UTC)
    return [Delivery.objects.create(arrived=late).pk for _ in range(3)]


def test_a_loader_gives_each_time_zone_its_own_result(pks):
    with scope():
        for zone, day in [("Asia/Tokyo", 2), (None, 1), ("UTC", 1)] * 2:
            with timezone.override(zone):
                assert Delivery.cached.day.get(pks[0]) == day


def test_a_condition_ignores_the_time_zone_of_whoever_loads(pks):
    with timezone.override("Asia/Tokyo"):
        assert list(Delivery.cached.on_the_first.get_many(pks)) == pks
