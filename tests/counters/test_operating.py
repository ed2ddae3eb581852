"""Naming a counter in commands and in tests."""

from io import StringIO

import pytest
from django.core.management import CommandError, call_command

from django_cachecontract import tenant
from django_cachecontract.models.counters import CounterStep
from django_cachecontract.testing import assert_hits, assert_misses
from tests.app.models.counted import Clip, Hashtag
from tests.counters.tools import add, fold
from tests.harness.factories import ShopFactory
from tests.operations.helpers import command


@pytest.mark.stacks("sqlite-redis")
def test_one_counter_can_be_taken_off_redis(clip):
    assert "app.Clip.plays is off" in command("disable", "app.clip.plays")
    add(clip, "plays")
    assert CounterStep.objects.count() == 1
    command("enable", "app.Clip.plays")
    add(clip, "plays")
    assert CounterStep.objects.count() == 1
    with pytest.raises(CommandError, match="can only be disabled or enabled"):
        command("canary", "app.Clip.plays", "--percent", 50)


@pytest.mark.stacks("sqlite-embedded")
def test_a_purged_total_is_read_again(clip):
    views = Clip.cached.views
    with assert_misses(1, views), assert_hits(1, "app.Clip.views") as reads:
        assert views.get(clip.pk) == views.get(clip.pk) == 0
    assert reads[0].age == 0 < reads[1].age
    command("purge", "app.Clip.views", "--tenant", clip.shop_id, "--key", clip.pk)
    with assert_misses(1):
        views.get(clip.pk)


@pytest.mark.stacks("mariadb-redis")
def test_a_key_that_the_database_takes_in_several_spellings(stack):
    Hashtag.objects.create(text="Café")
    spellings = ["Café", "cafe", "CAFÉ"]
    assert Hashtag.cached.uses.get("cafe") == 0
    for text in spellings:
        Hashtag.cached.uses.add(text)
    assert Hashtag.cached.uses.get_many(spellings) == dict.fromkeys(spellings, 3)
    fold()
    assert Hashtag.objects.get().uses == 3


@pytest.mark.parametrize(
    ("verb", "helper"), [("drain", "fold_counters"), ("publish", "deliver_events")]
)
def test_a_command_that_cant_work_inside_a_test_case_says_so(db, verb, helper):
    clip, errors = Clip.objects.create(shop=ShopFactory()), StringIO()
    with tenant(clip.shop_id):
        Clip.cached.views.add(clip.pk)
    call_command("cachecontract", verb, stdout=StringIO(), stderr=errors)
    assert f"testing.{helper}()" in errors.getvalue()
    assert CounterStep.objects.count() == 1
