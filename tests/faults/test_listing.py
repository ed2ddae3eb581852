"""Watches that nobody needs go away, and those that somebody needs don't."""

from datetime import timedelta

import pytest
from django.db.models import F

from django_cachecontract import SHARED, cached
from django_cachecontract.contracts import registry
from django_cachecontract.freshness import chores, listing
from django_cachecontract.freshness.database import open_database
from django_cachecontract.models import ListedWatch
from django_cachecontract.planning.watches import Watch
from tests.faults.tools import drain, is_hit, new_ticket, one_of_each, unlist_afterwards, warm

FORGOTTEN = Watch("app_ticket", ("shop_id", "dropped_long_ago"))


@pytest.fixture(autouse=True)
def _no_pause_between_rounds(monkeypatch):
    monkeypatch.setattr(chores, "RENEWAL_RETRY", 0)


def a_day_passes(*spared):
    ListedWatch.objects.exclude(pk__in=spared).update(listed=F("listed") - timedelta(hours=25))
    database, state = open_database("default")
    database.refresh(state, 0)
    drain()


def others_watches():
    """The list outlives a test, and holds watches that this process's contracts lack."""
    database, state = open_database("default")
    database.plans.complete(state)
    own = [watch.id for watch in database.catalog.own]
    return list(ListedWatch.objects.exclude(digest__in=own).values_list("pk", flat=True))


@one_of_each
def test_an_unneeded_watch_goes_after_two_rounds_and_a_needed_one_stays_active(stack):
    ticket, spared = new_ticket(), others_watches()
    database, state = open_database("default")
    listing.add(state, [FORGOTTEN])
    listing.activate(state, [FORGOTTEN])
    warm(ticket)
    before = database.follower.invalidations.sequence

    a_day_passes(*spared)
    drain()
    assert FORGOTTEN in database.catalog.listed - database.catalog.active
    assert FORGOTTEN in database.catalog.watches["app_ticket"]
    assert database.catalog.own <= database.catalog.active

    a_day_passes(*spared)
    assert FORGOTTEN not in database.catalog.watches["app_ticket"]
    assert not ListedWatch.objects.filter(digest=listing.LAST_ROUND).exists()
    assert database.follower.invalidations.sequence > before
    assert is_hit(ticket)


def deploy_and_warm_memo(pk):
    from tests.app.models.faults import Memo
    from tests.faults import tools

    if not hasattr(Memo, "cached"):
        tools.deploy_memos()
    tools.outwait("brief")
    return tools.warm_memo(Memo(pk=pk))


@pytest.mark.stacks("sqlite-embedded", "postgres-embedded")
def test_the_last_release_keeps_its_watches_although_it_never_renews_them(stack):
    from tests.app.models.faults import Memo

    unlist_afterwards(stack)
    memo, old, spared = Memo.objects.create(text="old"), stack.released_process(), others_watches()
    assert old.call(deploy_and_warm_memo, memo.pk) == "old"
    [row] = ListedWatch.objects.filter(definition__contains="app_memo").values_list("pk", flat=True)

    for text in ("first day", "second day"):
        a_day_passes(*spared)
        assert ListedWatch.objects.get(pk=row).listed is None
        Memo.objects.update(text=text)
        assert old.call(deploy_and_warm_memo, memo.pk) == text
        assert ListedWatch.objects.get(pk=row).listed is not None


def declare_functions(count):
    database, state = open_database("default")
    database.plans.complete(state)
    before = dict(database.plans._plans)
    for _ in range(count):
        cached(tenant=SHARED, owner="tests", max_stale=1)(others_watches)
        open_database("default")
    after = database.plans._plans
    kept = all(after.get(contract) is plan for contract, plan in before.items())
    return kept, len(after) - len(before), after.keys() <= set(registry.contracts().values())


@pytest.mark.stacks("sqlite-embedded")
def test_a_late_declaration_keeps_other_plans_and_drops_its_own_old_one(stack):
    assert stack.process().call(declare_functions, 40) == (True, 1, True)
