"""Adding, reading and folding, when nothing fails."""

import time
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from io import StringIO
from unittest import mock

import pytest
from asgiref.sync import async_to_sync
from django.core.management import call_command
from django.db import connection, transaction
from django.http import HttpResponse
from django.test import Client, override_settings
from django.test.utils import CaptureQueriesContext
from django.urls import path

from django_cachecontract import SHARED, InvalidKey, TenantRequired, cached, clock, scope, tenant
from django_cachecontract.counters import controls, startup
from django_cachecontract.counters.contract import BufferedCounter, CounterContract
from django_cachecontract.counters.reading import TotalsRead
from django_cachecontract.exceptions import InvalidContract
from django_cachecontract.http import edge_cache
from django_cachecontract.models.counters import CounterStep
from django_cachecontract.tasks import drain_outbox
from django_cachecontract.testing.counters import fold_counters
from tests.app.models.counted import Clip, Hashtag, Short
from tests.counters.tools import add, column, fold, total
from tests.harness import loads, wait_until
from tests.harness.factories import ShopFactory

one_stack = pytest.mark.stacks("sqlite-redis")
each_database = pytest.mark.stacks("sqlite-embedded", "postgres-redis", "mariadb-redis")
both_kinds = pytest.mark.parametrize("name", ["views", "plays"])


@each_database
@both_kinds
def test_adds_wait_and_are_folded_in_one_write(clip, name):
    counter = getattr(Clip.cached, name)
    for key, amount in [(clip.pk, 1), (str(clip.pk), "5"), (clip, -2), (clip.pk, 0)]:
        counter.add(key, amount)
    assert (column(clip, name), counter.get(clip.pk)) == (0, 4)
    with CaptureQueriesContext(connection) as seen:
        fold()
    assert sum(query["sql"].startswith("UPDATE") for query in seen) == 1
    assert (column(clip, name), counter.get(clip.pk), total(clip, name)) == (4, 4, 4)
    assert getattr(Clip.cached.by_id.get(clip.pk), name) == 4
    assert fold() == CounterStep.objects.count() == 0


@each_database
@both_kinds
@pytest.mark.parametrize("is_warm", [True, False])
def test_an_add_follows_its_transaction(clip, name, is_warm):
    counter = getattr(Clip.cached, name)
    if is_warm:
        counter.get(clip.pk)
    with suppress(ZeroDivisionError), transaction.atomic():
        counter.add(clip.pk, 100)
        assert counter.get(clip.pk) == 100
        raise ZeroDivisionError
    assert counter.get(clip.pk) == 0
    with suppress(ZeroDivisionError), transaction.atomic():
        transaction.on_commit(lambda: 1 / 0)  # Django skips the hooks after this one.
        counter.add(clip.pk, 1)
        with transaction.atomic():
            counter.add(clip.pk, 10)
            assert counter.get(clip.pk) == 11
            transaction.set_rollback(True)
        by_hand = connection.savepoint()
        counter.add(clip.pk, 20)
        transaction.savepoint_rollback(by_hand)
        counter.add(clip.pk, 2)
        assert counter.get(clip.pk) == 3
    assert counter.get(clip.pk) == total(clip, name) == 3


@pytest.mark.stacks("postgres-redis")
@both_kinds
def test_a_transaction_that_is_managed_by_hand(clip, name):
    counter = getattr(Clip.cached, name)
    counter.get(clip.pk)
    for end, expected in [(transaction.rollback, 0), (transaction.commit, 1)]:
        transaction.set_autocommit(False)
        counter.add(clip.pk)
        assert counter.get(clip.pk) == 1
        end()
        transaction.set_autocommit(True)
        assert counter.get(clip.pk) == expected


@pytest.mark.stacks("postgres-redis", "mariadb-redis", "mysql-redis")
def test_a_locked_row_holds_up_no_add_and_no_other_row(clip, stack):
    other = Clip.objects.create(shop=clip.shop)
    outsider = stack.raw_connection().cursor()
    outsider.execute("BEGIN")
    outsider.execute(f"SELECT 1 FROM app_clip WHERE id = {clip.pk} FOR UPDATE")
    outsider.execute(  # As another transaction's add, which hasn't committed.
        "INSERT INTO cachecontract_counterstep (counter, address, digest, amount) "
        "VALUES ('', '', '', 1)"
    )
    add(clip)
    add(other, times=20)
    fold()
    assert (column(clip), total(clip), column(other)) == (0, 1, 20)
    outsider.execute("COMMIT")
    fold()
    assert column(clip) == 1


@each_database
@both_kinds
def test_tenants_are_kept_apart(clip, name):
    counter = getattr(Clip.cached, name)
    counter.add(clip.pk)
    assert counter.get(clip.pk) == 1
    with tenant(ShopFactory()):
        counter.add(clip.pk, 50)
        assert counter.get_many([clip.pk]) == {}
        with pytest.raises(Clip.DoesNotExist):
            counter.get(clip.pk)
    with tenant(None):
        for use in (counter.add, counter.get):
            with pytest.raises(TenantRequired):
                use(clip.pk)
    assert total(clip, name) == 1
    fold()
    assert column(clip, name) == 1
    assert [(step.problem, step.amount) for step in CounterStep.objects.all()] == [("gone", 50)]


@pytest.mark.stacks("postgres-redis")
def test_schemas_are_kept_apart(stack):
    def run(sql):
        with connection.cursor() as cursor:
            cursor.execute(sql)

    Hashtag.objects.create(text="a")
    run('CREATE SCHEMA "North"; CREATE TABLE "North".app_hashtag (LIKE app_hashtag INCLUDING ALL)')
    stack.callback(run, 'RESET search_path; DROP SCHEMA "North" CASCADE')
    Hashtag.cached.uses.add("a", 1)
    assert Hashtag.cached.uses.get("a") == 1
    run('SET search_path TO "North", public')
    Hashtag.objects.create(text="a")
    Hashtag.cached.uses.add("a", 20)
    assert Hashtag.cached.uses.get("a") == 20
    fold()
    assert Hashtag.objects.get().uses == 20
    run("RESET search_path")
    assert Hashtag.objects.get().uses == 1


@each_database
def test_what_cannot_be_folded_is_set_aside_and_blocks_nothing(clip, caplog):
    deleted, full, fine = (Clip.objects.create(shop=clip.shop) for _ in range(3))
    Clip.cached.views.add(deleted.pk, 7)
    deleted.delete()
    Clip.cached.views.add(clip.pk, 5)
    Clip.cached.views.add(clip.pk, -100)
    Clip.cached.seats.add(full.pk, 11)
    Clip.cached.seats.add(fine.pk, 10)
    Clip.cached.tips.add(full.pk, 10_000)
    Clip.cached.tips.add(fine.pk, "9999.99")
    Hashtag.objects.create(text="big", uses=2**63 - 1)
    Hashtag.cached.uses.add("big")
    fold()
    assert (column(clip), column(full, "seats"), column(fine, "seats")) == (5, None, 10)
    assert column(fine, "tips") == total(fine, "tips") == Decimal("9999.99")
    assert sorted(CounterStep.objects.values_list("problem", "amount")) == [
        *[("gone", 7), ("range", -100), ("range", 1), ("range", 1_000_000), ("refused", 11)]
    ]
    assert caplog.text.count("set aside") == 5
    views = next(each for each in controls.status() if each.label == "app.Clip.views")
    assert (views.backlog, views.gone, views.refused, total(clip)) == (0, 1, 1, 5)

    Clip.objects.filter(pk=full.pk).update(seats=-5)
    assert controls.retry("app.Clip.seats") == 1
    fold()
    assert column(full, "seats") == 6
    add(clip)
    assert controls.discard("app.Clip.views") == 2
    assert total(clip) == 6


@each_database
def test_text_keys_follow_the_database(stack):
    texts = ["a", "it's %s", "é😀"]
    Hashtag.objects.bulk_create(Hashtag(text=text) for text in texts)
    for amount, text in enumerate([*texts, "A"], 1):
        Hashtag.cached.uses.add(text, amount)
    fold()
    first = 5 if Hashtag.objects.filter(text="A").exists() else 1
    assert Hashtag.cached.uses.get_many([*texts, "none"]) == dict(
        zip(texts, [first, 2, 3], strict=True)
    )


@one_stack
def test_many_rows_and_many_batches(clip, monkeypatch):
    monkeypatch.setattr("django_cachecontract.counters.folding.WORKER_BATCH", 250)
    clips = Clip.objects.bulk_create(Clip(shop=clip.shop) for _ in range(700))
    expected = {each.pk: each.pk % 3 + 1 for each in reversed(clips)}
    with transaction.atomic():
        for pk, amount in expected.items():
            Clip.cached.views.add(pk, amount)
    assert [*Clip.cached.views.get_many(expected).items()] == [*expected.items()]
    assert fold() == 700
    assert dict(Clip.objects.exclude(pk=clip.pk).values_list("pk", "views")) == expected


@one_stack
@both_kinds
def test_a_total_is_within_its_bound_and_shows_own_writes(clip, stack, name, monkeypatch):
    counter, other = getattr(Clip.cached, name), stack.process()
    assert counter.get(clip.pk) == 0
    other.call(add, clip, name)
    counter.add(clip.pk, 10)
    with loads() as seen:
        assert counter.get(clip.pk) == 10
    assert not seen
    monkeypatch.setattr(clock, "now", lambda: time.monotonic() + 600)
    assert counter.get(clip.pk) == 11
    with transaction.atomic():
        Clip.objects.update(**{name: 100})
        assert counter.get(clip.pk) == 111
        transaction.set_rollback(True)
    assert counter.get(clip.pk) == 11
    Clip.objects.update(**{name: 200})
    assert counter.get(clip.pk) == 211


@pytest.mark.stacks("postgres-redis")
@both_kinds
@pytest.mark.parametrize("meanwhile", ["fold", "add"])
def test_what_happens_during_a_read_is_counted_once(clip, stack, name, meanwhile):
    counter, other, original = getattr(Clip.cached, name), stack.process(), TotalsRead._columns
    counter.add(clip.pk)
    to_do = [lambda: other.call(fold) if meanwhile == "fold" else counter.add(clip.pk)]

    def interrupted(*args):
        while to_do:
            to_do.pop()()
        return original(*args)

    with scope():
        with mock.patch.object(TotalsRead, "_columns", interrupted):
            assert counter.get(clip.pk) == 1
        assert counter.get(clip.pk) == (1 if meanwhile == "fold" else 2)


def page(request, shop, pk, name):
    with tenant(shop):
        counter = getattr(Clip.cached, name)
        counter.add(Clip.cached.by_id.get(pk))
        return HttpResponse(str(counter.get(pk)))


urlpatterns = [path("<int:shop>/<int:pk>/<name>", page)]


@pytest.mark.stacks("sqlite-embedded", "postgres-redis")
@both_kinds
@pytest.mark.parametrize("atomic", [False, True])
def test_a_page_that_counts_its_views_hits_and_requests_fold(clip, stack, name, atomic):
    stack.connect("default", ATOMIC_REQUESTS=atomic)
    stack.enter_context(override_settings(ROOT_URLCONF=__name__))
    client, url = Client(), f"/{clip.shop_id}/{clip.pk}/{name}"
    assert "private" in client.get(url)["Cache-Control"]
    client.get(url)
    with loads() as seen:
        assert [int(client.get(url).text) for _ in range(30)] == [*range(3, 33)]
    assert not seen
    assert column(clip, name) == 0

    stack.enter_context(mock.patch("django_cachecontract.lifecycle._last_idle", clock.NEVER))
    for late in (601, 1202):  # Redis's adds become steps at the first look.
        CounterStep.objects.update(created="2020-01-01T00:00Z")
        with mock.patch.object(clock, "now", lambda late=late: time.monotonic() + late):
            client.get(url)
    assert column(clip, name) >= 33
    assert total(clip, name) == 34


@one_stack
def test_the_task_folds_now_and_then_and_the_command_at_once(clip):
    for _ in range(2):
        add(clip)
        drain_outbox()
        assert column(clip) == 1
    call_command("cachecontract", "drain", stdout=(out := StringIO()))
    assert (column(clip), "Folded 1 step" in out.getvalue()) == (2, True)


@one_stack
def test_async(clip):
    async def visit():
        await Clip.cached.plays.aadd(clip.pk, 2)
        return await Clip.cached.plays.aget(clip.pk), await Clip.cached.plays.aget_many([clip.pk])

    assert async_to_sync(visit)() == (2, {clip.pk: 2})


@both_kinds
def test_inside_a_test_case(db, name, django_capture_on_commit_callbacks):
    clip = Clip.objects.create(shop=ShopFactory())
    with tenant(clip.shop), django_capture_on_commit_callbacks() as hooks:
        add(clip, name, 2)
        assert getattr(Clip.cached, name).get(clip.pk) == 2
    assert (hooks, fold_counters(), column(clip, name)) == ([], 2, 2)


@pytest.mark.parametrize("amount", [1.5, "many", None, True, float("nan"), "inf", 10**16, "1e999"])
def test_a_wrong_amount(amount):
    with pytest.raises(ValueError, match="adds a whole number"):
        Hashtag.cached.uses.add("a", amount)


def test_a_wrong_key():
    for use, key in [(Clip.cached.views.add, "x"), (Clip.cached.views.get_many, "12")]:
        with pytest.raises(InvalidKey):
            use(key)


@pytest.mark.parametrize(
    ("terms", "check"),
    [
        ({"field": "view"}, "E001"),
        ({"field": "title"}, "E001"),
        ({"field": "id"}, "E001"),
        ({"field": "shop"}, "E001"),
        ({"max_loss": -1}, "E005"),
        ({"vary": "user"}, "E005"),
        ({"field": "tips", "max_loss": 5}, "E008"),
        ({"sensitive": True, "max_loss": 5}, "E008"),
    ],
)
def test_a_wrong_declaration(terms, check):
    right = BufferedCounter(name="n", field="views", tenant=SHARED, owner="x", max_stale=1)
    CounterContract(Clip, replace(right, field="tips", max_loss="5", approved_by="finance"))
    with pytest.raises(InvalidContract, match=check):
        CounterContract(Clip, replace(right, **terms))


@cached(tenant="shop", owner="tests", max_stale=600)
def views_of(pk):
    return Clip.cached.views.get(pk)


@one_stack
def test_a_function_does_not_keep_a_total(clip):
    for expected in range(3):
        assert views_of(clip.pk) == expected
        add(clip)


def queried_page(request, shop, pk):
    with tenant(shop):
        Clip.cached.views.add(Clip.objects.get(pk=pk))
        return HttpResponse(str(Clip.cached.views.get(pk)))


@edge_cache(tenant_in="path")
def public_page(request, pk):
    return HttpResponse(str(Hashtag.cached.uses.get(pk)))


urlpatterns += [path("q/<int:shop>/<int:pk>", queried_page), path("public/<pk>", public_page)]


@one_stack
def test_counting_and_folding_are_not_a_get_that_writes(clip, stack):
    queries = {"QUERIES": {"app.Clip": {"owner": "tests", "max_stale": 600}}}
    stack.enter_context(override_settings(ROOT_URLCONF=__name__, CACHECONTRACT=queries))
    client, url = Client(), f"/q/{clip.shop_id}/{clip.pk}"

    def hits():
        with loads() as seen:
            client.get(url)
        return not seen

    wait_until(hits, "a hit")
    CounterStep.objects.update(created="2020-01-01T00:00Z")
    startup._due.clear()
    with mock.patch("django_cachecontract.lifecycle._last_idle", clock.NEVER):
        views = int(client.get(url).text)
    assert column(clip) == views
    assert [hits() for _ in range(4)][1:] == [True] * 3


@one_stack
def test_a_cdn_is_not_offered_a_total(stack):
    stack.enter_context(override_settings(ROOT_URLCONF=__name__))
    Hashtag.objects.create(text="a")
    assert "public" not in Client().get("/public/a").get("Cache-Control", "")


@one_stack
def test_a_proxy_counts_in_its_parents_counter(clip):
    Short.cached.views.add(clip.pk)
    assert total(clip) == 1
    fold()
    assert column(clip) == Short.cached.views.get(clip.pk) == 1
    with pytest.raises(Short.DoesNotExist):
        Short.cached.views.get(0)


@pytest.mark.stacks("postgres-redis")
def test_under_row_security_an_add_is_a_plain_update(stack):
    run = stack.raw_connection().execute
    run("ALTER TABLE app_hashtag ENABLE ROW LEVEL SECURITY")
    stack.callback(run, "ALTER TABLE app_hashtag DISABLE ROW LEVEL SECURITY")
    stack.forget()
    Hashtag.objects.create(text="a")
    Hashtag.cached.uses.add("a", 2)
    assert Hashtag.objects.get().uses == Hashtag.cached.uses.get("a") == 2
