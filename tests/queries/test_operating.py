"""A ``CachedQueries`` is operated like any other contract."""

import subprocess
import sys
from contextlib import closing

import pytest
from django.db import connection

from django_cachecontract import cached_queries
from django_cachecontract.operations import audit, controls, erasing
from django_cachecontract.queries import records, repeats
from django_cachecontract.tasks import drain_outbox
from django_cachecontract.testing import advance_clock, assert_hits, assert_misses, failing_cache
from tests.app.models.debates import Chamber, Debate, Keyword, Scribe
from tests.harness import ROOT, wait_until
from tests.harness.factories import ShopFactory
from tests.operations.helpers import events, redis_bytes
from tests.queries.conftest import SETTINGS, declare, is_cached, selects, unlisting

debates = Debate.objects
two_stacks = pytest.mark.stacks("sqlite-embedded", "postgres-redis")


def joined():
    return list(debates.select_related("chamber"))


def outside(stack, *statements):
    with closing(stack.raw_connection().cursor()) as cursor:
        for sql in statements:
            cursor.execute(sql)


@two_stacks
@pytest.mark.parametrize("label", ["app.Debate.queries", "app.Chamber.queries", None])
def test_each_of_a_querys_contracts_can_purge_it_and_switch_it_off(data, label):
    assert is_cached(joined)
    controls.purge(label)
    assert [selects(joined), selects(joined)] == [1, 0]
    controls.set_switch(label, "off")
    assert [selects(joined), selects(lambda: debates.get(chamber__name="south"))] == [1, 1]
    with cached_queries():
        assert type(joined()[0]._state) is type(data.first._state)
    controls.set_switch(label, "on")
    assert is_cached(joined)


@two_stacks
def test_shadow_mode_answers_from_the_database_and_counts_differences(stack, data):
    controls.set_switch("app.Debate.queries", "shadow")
    drain_outbox()
    assert not is_cached(joined)
    outside(stack, "UPDATE app_debate SET title = 'Unseen'")
    with cached_queries():
        assert joined()[0].title == "Unseen"
    assert events("app.Debate.queries").get("shadow_mismatches") == 1


@two_stacks
def test_purging_a_tenant_reaches_every_entry_that_may_hold_its_rows(data):
    reads = {
        "its own": lambda: list(Chamber.objects.filter(shop=data.north.shop_id)),
        "by key": lambda: debates.get(pk=data.first.pk),
        "everybody's": debates.count,
        "links": lambda: list(data.first.keywords.all()),
        "another's": lambda: list(Chamber.objects.filter(shop=data.south.shop_id)),
        "shared": Keyword.objects.count,
    }
    assert all(map(is_cached, reads.values()))
    controls.purge(tenant=data.north.shop_id)
    assert {name for name, read in reads.items() if not selects(read)} == {"another's", "shared"}


@pytest.mark.stacks("sqlite-redis")
def test_erasing_a_tenant_leaves_nothing_of_its_rows_or_parameters(stack, data):
    assert is_cached(lambda: debates.get(title="Second"))
    wait_until(lambda: b"Second" in redis_bytes(stack))
    assert "Second" in repr(repeats.known)
    erasing.erase(tenant=data.north.shop_id)
    assert b"Second" not in redis_bytes(stack)
    selects(Keyword.objects.count)
    assert "Second" not in repr(repeats.known)


@two_stacks
def test_an_audit_finds_a_write_that_went_unseen(stack, data):
    def mismatches():
        [result] = audit.run("app.Debate.queries", wait=0).values()
        return result.wrong

    drain_outbox()  # Or the audit's own drain would invalidate the entry.
    assert is_cached(joined)
    assert mismatches() == 0
    outside(stack, "UPDATE app_debate SET title = 'Unseen'")
    assert mismatches() > 0


@two_stacks
def test_the_record_says_which_table_invalidated_a_shape(data):
    for write in (
        lambda: Chamber.objects.filter(name="north").update(name="up"),
        lambda: debates.update(title="New"),
        lambda: controls.purge("app.Chamber.queries"),
    ):
        assert is_cached(joined)
        write()
    assert is_cached(joined)
    [record] = [each for each in records.snapshot() if len(each.tables) == 2]
    assert record.invalidated_by == {"app_chamber": 1, "app_debate": 1, "a purge": 1}


@two_stacks
def test_the_smallest_ttl_applies_and_a_failing_cache_fails_no_read(stack, data):
    declare(stack, {"app.Chamber": {"ttl": 5}})
    assert is_cached(joined)
    assert is_cached(debates.count)
    advance_clock(6)
    assert (selects(joined), selects(debates.count)) == (1, 0)
    with failing_cache(), cached_queries():
        assert len(joined()) == 3


@pytest.mark.stacks("postgres-redis")
def test_row_security_keeps_a_query_uncached_even_on_a_many_to_many_table(stack, data):
    security = "ALTER TABLE app_debate_keywords {} ROW LEVEL SECURITY".format
    outside(stack, security("ENABLE"))
    stack.callback(outside, stack, security("DISABLE"))
    stack.forget()
    assert not is_cached(data.first.keywords.count)
    assert is_cached(Keyword.objects.count)


@pytest.mark.stacks("sqlite-embedded")
def test_a_wildcard_leaves_out_a_table_that_triggers_write(stack, data):
    outside(
        stack,
        "CREATE TRIGGER renames AFTER INSERT ON app_keyword "
        "BEGIN UPDATE app_scribe SET name = 'Renamed'; END",
    )
    stack.callback(outside, stack, "DROP TRIGGER renames")
    stack.enter_context(unlisting())
    declare(stack, QUERIES={"app.*": {}})
    assert not is_cached(Scribe.objects.count)


def test_it_works_in_a_test_case_with_the_helpers(db, settings):
    settings.CACHECONTRACT = SETTINGS
    chamber = Chamber.objects.create(shop=ShopFactory(), name="north")
    with cached_queries(), assert_misses(1, Chamber), assert_hits(2, Chamber):
        assert [Chamber.objects.get(pk=chamber.pk).name for _ in range(3)] == ["north"] * 3
    Chamber.objects.update(name="up")
    with cached_queries():
        assert Chamber.objects.get(pk=chamber.pk).name == "up"
    assert connection.in_atomic_block


UNDECLARED = """
import django
from django.conf import settings
from django.db import models, transaction
from django.test import Client
from django_cachecontract import cached_queries

OURS = "django_cachecontract.middleware.CacheContractMiddleware"

def methods():
    return [dict(vars(kind)) for kind in (models.QuerySet, models.Model, transaction.Atomic)]

visit = cached_queries()(lambda: Client().get("/static/none"))
django.setup()
settings.CACHECONTRACT, settings.MIDDLEWARE = {}, [OURS]
before = methods()
visit()
assert methods() == before
assert not hasattr(models.QuerySet.get, "__wrapped__")
"""


def test_nothing_is_patched_in_a_project_that_declares_none():
    command = [sys.executable, "-c", UNDECLARED]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
