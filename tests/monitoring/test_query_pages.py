"""A CachedQueries contract on the dashboard and in the commands."""

from unittest import mock

import pytest
from django.core.management import CommandError
from django.db.models import F
from django.db.models.functions import Random
from django.http import HttpResponse
from django.urls import path

from django_cachecontract import cached_queries
from django_cachecontract.models.statistics import Bucket, QueryShape
from django_cachecontract.monitoring import figures, health, statistics
from testproject.urls import urlpatterns as shop_patterns
from tests.app.models.library import Novel, Writer
from tests.harness import loads, wait_until
from tests.harness.factories import ShopFactory
from tests.monitoring.helpers import OVERVIEW
from tests.monitoring.test_admin import confirm, text_of
from tests.operations.helpers import command

pytestmark = [pytest.mark.stacks("sqlite-redis"), pytest.mark.urls(__name__)]
LABEL, SECRET = "app.Novel.queries", "a private title"
PAGE = f"{OVERVIEW}contract/{LABEL}/"


def rename(request):
    return HttpResponse(Novel.objects.update(title=F("title")))


urlpatterns = [path("rename", rename, name="rename"), *shop_patterns]


def is_hit(**filters):
    with loads() as seen, cached_queries():
        Novel.objects.filter(**filters).count()
    return not seen


@pytest.fixture
def novel(stack, settings):
    stack.callback(command, "reset", "--unlist")
    queries = {"app.Novel": {}, "auth.*": {}, "app.Visit": None}
    terms = {"DEFAULTS": {"owner": "web", "max_stale": 30}, "QUERIES": queries}
    settings.CACHECONTRACT = settings.CACHECONTRACT | terms
    made = Novel.objects.create(shop=ShopFactory(), writer=Writer.objects.create(), title=SECRET)
    wait_until(is_hit)
    return made


def test_the_page_lists_shapes_with_no_values(novel, operator, skip_ahead):
    assert [is_hit(title=SECRET) for _ in range(3)] == [False, True, True]
    novel.delete()
    is_hit(title=SECRET)
    with cached_queries():
        list(Novel.objects.order_by(Random()))
    operator.get("/rename")
    page = text_of(operator.get(PAGE))
    assert "WHERE app_novel.title = ? 2 hits; 2 missed; 1 invalidated by app_novel" in page
    assert "1 not cached: " in page and "The view rename writes this model" in page
    stored = [*Bucket.objects.values_list("figures"), *QueryShape.objects.values_list("text")]
    assert SECRET not in page + str(stored)

    skip_ahead(10 * 86_400)
    health.check()
    assert not QueryShape.objects.exists()


def test_only_the_busiest_shapes_are_stored(novel):
    for _ in range(9):
        is_hit(title="busy")
    is_hit(writer=1), is_hit(shop=1)
    with mock.patch.object(figures, "TOP_SHAPES", 2):
        statistics.catch_up()
    kept = [figures.decode(text).shapes for (text,) in Bucket.objects.values_list("figures")]
    assert max(map(len, kept)) == 2 and 8 in [c.get("hits") for s in kept for c in s.values()]


def test_cards_say_what_is_cached_and_what_is_left_out(novel):
    cards = command("cards")
    assert "| the ORM's queries on app.Novel |" in cards
    assert "per tenant (shop), by its foreign keys" in cards
    assert "| auth.User | It holds" in cards and "| app.Visit | 'app.Visit' leaves it out." in cards


@pytest.mark.parametrize("contract", [LABEL, None])
def test_purging_a_tenant_reaches_every_query_that_may_hold_its_rows(novel, operator, contract):
    other = ShopFactory()
    queries = [{"shop": novel.shop_id}, {}, {"title": SECRET}, {"shop": other.pk}]
    for filters in queries:
        is_hit(**filters)
    confirm(operator, "purge", contract, tenant=novel.shop_id)
    assert [is_hit(**filters) for filters in queries] == [False, False, False, True]


def test_erasing_a_tenant_removes_them_from_redis(novel, stack):
    is_hit(title=SECRET), is_hit(title="waits for the first to be stored")
    assert stack.redis.client().keys(f"*{LABEL}*")
    command("erase", "--tenant", novel.shop_id)
    assert not stack.redis.client().keys(f"*{LABEL}*")
    with pytest.raises(CommandError, match=LABEL):
        command("purge", LABEL, "--tenant", novel.shop_id, "--key", 1)


def test_the_page_and_the_card_say_which_writes_invalidate_it(novel, operator):
    Novel.objects.filter(pk=novel.pk).update(title="renamed")
    page = text_of(operator.get(PAGE))
    assert "UPDATE app_novel 1" in page and "No writes in this period" not in page
    assert "Invalidated by writes to app_novel, or to a table that a query joins" in page
