"""A function depends on what it was seen to read, and is never kept on less."""

from contextvars import ContextVar

import pytest
from asgiref.sync import async_to_sync, sync_to_async
from django.contrib.auth.models import User
from django.db import connection, transaction
from django.db.models.functions import Now
from django.http import HttpResponse
from django.template import engines

from django_cachecontract import SHARED, cached, tallies, tenant
from django_cachecontract.middleware import CacheContractMiddleware
from django_cachecontract.testing import advance_clock, assert_hits, capture_reads
from testproject.shop.models import Order, OrderLine, Product, Review
from tests.app.models.catalog import Diary, Greeting, Item, Recall, Tracked
from tests.app.models.managed import DiaryView, Logbook
from tests.harness import wait_until
from tests.harness.factories import ProductFactory, ReviewFactory

TERMS = {"tenant": "shop", "owner": "tests", "max_stale": 5}
ANYONES = TERMS | {"tenant": SHARED}


def reasons(function, *args):
    with capture_reads(function) as reads:
        function(*args)
    return reads[-1].reasons


def warm(function, *args):
    wait_until(lambda: reasons(function, *args) == ())


def count_reviews(product_id):
    return Review.objects.filter(product=product_id).count()


async def acount_reviews(product_id):
    return await Review.objects.filter(product=product_id).acount()


@pytest.mark.stacks("sqlite-embedded", "postgres-redis", "mariadb-redis")
def test_a_table_that_contracts_read_needs_no_depends(stack, product):
    function, other = cached(**TERMS)(count_reviews), ProductFactory(shop=product.shop)
    writer = stack.process()
    warm(function, product.pk)
    ReviewFactory(product=other)
    with assert_hits(1):
        assert function(product.pk) == 0
    writer.call(add_review, product.pk)
    wait_until(lambda: function(product.pk) == 1)


def add_review(product_id):
    ReviewFactory(product=Product.objects.get(pk=product_id))


def test_an_async_functions_queries_are_seen(db, product):
    function = async_to_sync(cached(**TERMS)(acount_reviews))
    for expected in (0, 1):
        assert function(product.pk) == expected
        with assert_hits(1):
            function(product.pk)
        ReviewFactory(product=product)


async def on_another_thread():
    def read():
        try:
            return Tracked.objects.count()
        finally:
            connection.close()

    return await sync_to_async(read, thread_sensitive=False)()


@pytest.mark.stacks("postgres-redis")
def test_queries_that_async_code_sends_to_other_threads_are_seen(stack):
    function = cached(**ANYONES)(on_another_thread)
    with capture_reads(function) as reads:
        wait_until(lambda: async_to_sync(function)() == 0 and reads[-1].reasons == ())
    Tracked.objects.create()
    assert async_to_sync(function)() == 1


def branches(everything):
    return (
        (Diary.objects.count(), Logbook.objects.count()) if everything else Recall.objects.count()
    )


def test_an_unwatched_table_is_reported_and_the_result_is_not_kept(db, product, caplog):
    function = cached(name="tests.branches", **TERMS)(branches)
    for expected in range(3):
        assert function(True) == (expected, 0)
        Diary.objects.create()
    assert reasons(function, True) == ("unwatched table",)
    assert tallies.of("tests.branches").events["unwatched:app.Diary"] == 4
    [line] = [record.message for record in caplog.records if "tests.branches" in record.message]
    assert "app.Diary, app.Logbook" in line
    warm(function, False)


def name_of(pk):
    return Product.objects.get(pk=pk).name


def test_a_wrong_narrowing_is_not_trusted(db, product):
    function, theirs = cached(**TERMS, depends={Product: "shop"})(name_of), ProductFactory()
    warm(function, theirs.pk)
    Product.objects.filter(pk=theirs.pk).update(name="Renamed")
    assert function(theirs.pk) == "Renamed"


def lines_of(shop_id):
    return OrderLine.objects.filter(order__shop=shop_id).count()


def test_a_path_to_the_tenant_spares_other_tenants_writes(db, product):
    function = cached(**TERMS, depends={OrderLine: "order__shop"})(lines_of)
    ours, theirs = (
        Order.objects.create(shop=shop, total=0) for shop in (product.shop, ProductFactory().shop)
    )
    warm(function, product.shop_id)
    line = theirs.lines.create(product=product, quantity=1, unit_price=1)
    with assert_hits(1):
        assert function(product.shop_id) == 0
    OrderLine.objects.filter(pk=line.pk).update(order=ours)
    assert function(product.shop_id) == 1


def count_users():
    return User.objects.count()


def test_what_the_checks_refuse_in_depends_is_not_kept(db, product, rf):
    assert reasons(cached(**ANYONES)(name_of), product.pk) == ("wider audience",)
    warm(cached(**ANYONES, approved_by="legal")(name_of), product.pk)

    cached(name="tests.watcher", **TERMS, depends=User, approved_by="security")(count_users)
    assert reasons(cached(**TERMS)(count_users)) == ("sensitive",)
    relaxed = cached(**TERMS, approved_by="security", stale_if_error=True)(count_users)
    assert reasons(relaxed) == ("sensitive",)
    approved = cached(**TERMS, approved_by="security")(count_users)

    def view(request):
        with tenant(product.shop):
            return HttpResponse(approved())

    assert "no-store" in CacheContractMiddleware(view)(rf.get("/"))["Cache-Control"]
    warm(approved)


def locked(pk):
    with transaction.atomic():
        return Product.objects.select_for_update().get(pk=pk).name


def count_past():
    return Item.objects.filter(touched__lt=Now()).count()


def test_queries_that_depend_on_the_moment(db, product):
    assert reasons(cached(**TERMS)(locked), product.pk) == ("uncacheable query",)
    function = cached(**TERMS)(count_past)
    warm(function)
    advance_clock(TERMS["max_stale"])
    assert reasons(function) == ("expired",)


def through_a_view():
    with connection.cursor() as cursor:
        cursor.execute("SELECT COUNT(*) FROM entries")
        return cursor.fetchone()[0]


def test_depends_stands_for_what_cannot_be_seen(db, product):
    with connection.cursor() as cursor:
        cursor.execute("CREATE VIEW entries AS SELECT * FROM app_diary")
    function = cached(**TERMS, depends=Diary)(through_a_view)
    warm(function)
    Diary.objects.create()
    assert function() == 1


def alter(stack, do, undo):
    def run(sql):
        with connection.cursor() as cursor:
            cursor.execute(sql)

    run(do)
    stack.callback(run, undo)
    stack.forget()


def count_in_view():
    return DiaryView.objects.count()


@pytest.mark.stacks("sqlite-embedded", "postgres-redis")
def test_a_view_needs_the_tables_behind_it(stack):
    alter(stack, "CREATE VIEW app_diaryview AS SELECT * FROM app_diary", "DROP VIEW app_diaryview")
    assert reasons(cached(**ANYONES)(count_in_view)) == ("unwatched table",)
    assert reasons(cached(**ANYONES, depends=DiaryView)(count_in_view)) == ("view",)
    function = cached(**ANYONES, depends=Diary)(count_in_view)
    warm(function)
    Diary.objects.create()
    assert function() == 1


def count_tracked():
    return Tracked.objects.count()


@pytest.mark.stacks("postgres-redis")
def test_row_security_needs_approval(stack):
    switch = "ALTER TABLE app_tracked {} ROW LEVEL SECURITY"
    alter(stack, switch.format("ENABLE"), switch.format("DISABLE"))
    function = cached(**ANYONES)(count_tracked)
    wait_until(lambda: reasons(function) == ("row security",))
    warm(cached(**ANYONES, approved_by="security")(count_tracked))


chosen = ContextVar("chosen", default="default")


class ByTenant:
    def db_for_write(self, model, **hints):
        return chosen.get() if model is Tracked else "default"

    db_for_read = db_for_write


class ToReplica:
    def db_for_read(self, model, **hints):
        return "replica" if model is Tracked else None

    def db_for_write(self, model, **hints):
        return "default"


def direct():
    return Tracked.objects.get().name


def nested():
    return Tracked.cached.by_id.get(1).name


def raw():
    return Tracked.objects.raw("SELECT * FROM app_tracked")[0].name


def two_databases():
    return Diary.objects.count() * "?" + direct()


@pytest.mark.stacks("sqlite-embedded", "postgres-redis")
def test_a_router_never_hands_a_result_to_another_database(stack, settings, monkeypatch):
    aliases = ["default", stack.connect("north")]
    for alias in aliases:
        Tracked.objects.using(alias).create(pk=1, name=alias)
    settings.DATABASE_ROUTERS = [ByTenant()]
    declare = cached(**ANYONES | {"max_stale": 30}, depends=[Diary])
    inner = declare(direct)
    monkeypatch.setitem(globals(), "inner", inner)
    monkeypatch.setattr(Greeting, "loader", staticmethod(lambda rows: direct()))
    page = engines["django"].from_string(
        '{% load cachecontract %}{% cached "t" tenant=SHARED owner="t" max_stale=5 with p=p %}'
        "{{ p.name_there }}{% endcached %}"
    )
    monkeypatch.setattr(Diary, "name_there", staticmethod(nested), raising=False)
    diary = Diary(pk=1)
    functions = [inner, *map(declare, (nested, raw, outer))]
    others = [declare(two_databases), Greeting.cached.custom.get, lambda: page.render({"p": diary})]
    others += [async_to_sync(Greeting.cached.custom.aget), async_to_sync(declare(adirect))]
    others.append(lambda: Greeting.cached.custom.get_many(iter([()]))[()])
    for alias in aliases * 2:
        token = chosen.set(alias)
        try:
            for read in [*functions, *others] * 2:
                assert read() == alias
            for function in functions:
                warm(function)
        finally:
            chosen.reset(token)


def outer():
    return globals()["inner"]()


async def adirect():
    return (await Tracked.objects.aget()).name


def from_replica(named):
    rows = Tracked.objects.using("replica") if named else Tracked.objects
    return [(row.name, row._state.db) for row in rows.all()]


@pytest.mark.stacks("sqlite-embedded")
def test_a_function_behind_a_replica_loads_from_the_primary(stack, settings):
    Tracked.objects.create(name="current")
    Tracked.objects.using(stack.connect("replica")).create(name="behind")
    settings.DATABASE_ROUTERS = [ToReplica()]
    function = cached(**ANYONES)(from_replica)
    with tenant(None):
        warm(function, False)
        assert function(False) == [("current", "replica")]
        assert function(True) == [("behind", "replica")]
        assert reasons(function, True) == ("other database",)
