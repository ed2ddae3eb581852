"""The audit, shadow mode and the test helpers treat ``CachedQueries`` like any contract."""

import pytest
from django.db import OperationalError

from django_cachecontract import scope
from django_cachecontract.operations import audit
from django_cachecontract.operations.controls import set_switch
from django_cachecontract.operations.differences import ROWS
from django_cachecontract.queries import cached_queries
from django_cachecontract.testing import (
    assert_hits,
    assert_misses,
    capture_reads,
    failing_cache,
    failing_loader,
)
from tests.app.models.operations import Author, Essay
from tests.harness import loads, wait_until
from tests.harness.crowds import configure, drain
from tests.harness.factories import ShopFactory
from tests.operations.helpers import events

pytestmark = pytest.mark.stacks("postgres-redis", "sqlite-embedded")
ESSAYS, AUTHORS = "app.Essay.queries", "app.Author.queries"


def texts(shop):
    with scope(), cached_queries():
        return list(Essay.objects.filter(shop=shop).values_list("text", "author__name"))


def is_cached(shop):
    with loads() as seen:
        texts(shop)
    return not seen


def rename_unseen(stack):
    stack.raw_connection().cursor().execute("UPDATE app_author SET name = 'new'")


@pytest.fixture
def shop(stack):
    terms = {"owner": "tests", "max_stale": 300}
    configure(stack, QUERIES={"app.Essay": terms, "app.Author": terms})
    shop = ShopFactory()
    Essay.objects.create(shop=shop, text="text", author=Author.objects.create(name="old"))
    drain()  # Or catching up would hear of these rows again, and excuse a mismatch.
    wait_until(lambda: is_cached(shop), "a cached query")
    return shop


def test_an_audit_finds_and_repairs_a_wrong_result(stack, shop):
    def findings():
        results = [audit.run(label)[label] for label in (ESSAYS, AUTHORS)]
        return [(each.checked, each.wrong, each.fields) for each in results if each.checked]

    assert findings() == [(1, 0, [])]
    rename_unseen(stack)
    assert texts(shop) == [("text", "old")]
    assert findings() == [(1, 1, [ROWS])]
    assert texts(shop) == [("text", "new")]


@pytest.mark.parametrize("label", [ESSAYS, AUTHORS])
def test_shadow_mode_on_either_table_serves_the_database_and_counts_mismatches(stack, shop, label):
    def mismatches():
        return sum(events(each).get("shadow_mismatches", 0) for each in (ESSAYS, AUTHORS))

    set_switch(label, "shadow")
    assert texts(shop) == texts(shop) == [("text", "old")]
    assert mismatches() == 0
    rename_unseen(stack)
    assert texts(shop) == [("text", "new")]
    assert mismatches() == 1


def test_the_helpers_name_a_query_by_any_of_its_models(shop):
    with assert_hits(1, Essay), assert_hits(1, AUTHORS), assert_hits(0, Essay.cached.by_id):
        texts(shop)
    Author.objects.update(name="new")
    with assert_misses(1, Author), capture_reads() as reads:
        texts(shop)
    [read] = reads
    assert {each.label for each in (read.contract, *read.others)} == {ESSAYS, AUTHORS}
    with failing_cache(), assert_misses(1, Essay):
        assert texts(shop) == [("text", "new")]
        with failing_loader(Author), pytest.raises(OperationalError):
            texts(shop)
