"""A writer sees its own writes, and nobody else sees them before they commit."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from asgiref.sync import async_to_sync
from django.db import IntegrityError, OperationalError, connection, connections, transaction
from django.db.models import Exists, OuterRef, Q

from django_cachecontract import scope, tenant
from django_cachecontract.models import Outbox
from django_cachecontract.outbox import log
from tests.app.models.catalog import Brand, Diary, Item, Recall, Slot
from tests.catalog import stock_shop
from tests.harness import loads, wait_until


def name_of(shop, pk):
    with tenant(shop):
        return Item.cached.by_id.get(pk).name


@pytest.fixture
def a(stack):
    a = stock_shop()
    a.read = lambda: name_of(a.shop.pk, a.item.pk)
    a.rename = lambda name: Item.objects.filter(pk=a.item.pk).update(name=name)
    process = stack.process()
    a.read_elsewhere = lambda: process.call(name_of, a.shop.pk, a.item.pk)
    with scope():
        assert a.read() == a.read_elsewhere() == "item"
        yield a


def in_a_thread(function):
    def run():
        try:
            return function()
        finally:
            connections.close_all()

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(run).result()


def test_own_writes_are_seen_at_once_and_by_nobody_else(a):
    with transaction.atomic():
        a.rename("mine")
        assert a.read() == a.read() == "mine"
        assert in_a_thread(a.read) == a.read_elsewhere() == "item"
        assert a.read() == "mine"
    assert a.read() == in_a_thread(a.read) == a.read_elsewhere() == "mine"


def test_a_write_to_a_joined_row_is_not_shared_before_commit(a):
    def brand():
        with tenant(a.shop):
            return Item.cached.by_code.get("A").brand.name

    with pytest.raises(ZeroDivisionError), transaction.atomic():
        Brand.objects.update(name="uncommitted")
        assert (brand(), in_a_thread(brand), brand()) == ("uncommitted", "brand", "uncommitted")
        raise ZeroDivisionError
    assert brand() == "brand"


def test_async_code_inside_atomic_sees_its_writes(a):
    async def read():
        with tenant(a.shop.pk):
            return (await Item.cached.by_id.aget(a.item.pk)).name

    assert async_to_sync(read)() == "item"
    with transaction.atomic():
        a.rename("mine")
        assert async_to_sync(read)() == "mine"


def test_a_rollback_leaves_no_trace(a):
    rows = Outbox.objects.count()
    with pytest.raises(ZeroDivisionError), transaction.atomic():
        a.rename("undone")
        assert a.read() == "undone"
        raise ZeroDivisionError
    with transaction.atomic():
        with transaction.atomic():
            a.rename("undone")
            assert a.read() == "undone"
            transaction.set_rollback(True)
        assert a.read() == "item"
    with loads() as queries, scope():
        assert a.read() == "item"
    assert (queries, Outbox.objects.count()) == ([], rows)


@pytest.mark.stacks("sqlite-embedded", "sqlite-redis", "postgres-embedded", "postgres-redis")
def test_a_commit_that_fails_on_a_deferred_constraint(a):
    hooks, rows = [], Outbox.objects.count()
    with pytest.raises(IntegrityError), transaction.atomic():
        a.rename("undone")
        Slot.objects.create(shelf_id=987_654)
        transaction.on_commit(lambda: hooks.append("ran"))
    with pytest.raises(IntegrityError):
        Item.objects.filter(stock=1).update(name="undone", shelf=987_654)
    with loads() as queries, scope():
        assert a.read() == "item"
    assert (queries, hooks, Outbox.objects.count()) == ([], [], rows)
    a.rename("later")
    assert a.read() == a.read_elsewhere() == "later"


def test_an_earlier_hook_reads_the_new_value_and_may_raise(a):
    seen = []
    with pytest.raises(ZeroDivisionError), transaction.atomic():
        transaction.on_commit(lambda: seen.extend([a.read(), a.read_elsewhere()]))
        transaction.on_commit(lambda: 1 / 0)
        a.rename("committed")
    assert seen == ["committed"] * 2


def test_a_write_and_its_outbox_row_commit_together(a, monkeypatch):
    monkeypatch.setattr(log, "table", lambda prefix: "nowhere")
    for write in (lambda: a.rename("lost"), lambda: Item.objects.update(name="lost")):
        with pytest.raises(Exception, match="nowhere"):
            write()
        assert not Item.objects.filter(name="lost").exists()


def test_the_caller_gets_the_result_that_it_asked_for(a):
    name = connection.ops.quote_name
    table, pk = name("app_brand"), name("id")
    with connection.cursor() as cursor:
        cursor.execute(
            f"INSERT INTO {table} ({name('name')}, {name('visible')}) VALUES (%s, %s)", ["x", True]
        )
        assert (cursor.rowcount, cursor.description) == (1, None)
        if connection.vendor != "postgresql":
            assert cursor.lastrowid == Brand.objects.get(name="x").pk
        new = Brand.objects.get(name="x").pk
        cursor.execute(
            f"DELETE FROM {table} WHERE {table}.{pk} = %s RETURNING {name('name')}", [new]
        )
        assert ([column[0] for column in cursor.description], cursor.fetchall()) == (
            ["name"],
            [("x",)],
        )
        cursor.execute("SELECT 1, 2")
        assert cursor.fetchone() == (1, 2)
    assert Item.objects.filter(shop=a.shop).update(stock=1) == 3
    assert Item.objects.filter(pk=0).update(code="none") == 0


@pytest.mark.stacks("sqlite-embedded")
def test_upkeep_never_swallows_a_write_whose_rows_are_unread(stack, monkeypatch):
    """SQLite commits INSERT ... RETURNING only once its rows have been fetched."""
    monkeypatch.setattr("django_cachecontract.freshness.database.Database.has_chores", True)
    monkeypatch.setattr(
        "django_cachecontract.freshness.database.Database.do_chores",
        lambda self, ours: ours.is_untracked() or (ours.execute("BEGIN"), ours.execute("ROLLBACK")),
    )
    Diary.objects.create()
    assert stack.raw_connection().execute("SELECT count(*) FROM app_diary").fetchone() == (1,)


@pytest.mark.stacks("postgres-redis", "mariadb-redis")
def test_old_values_are_read_under_the_rows_lock(a):
    """The second writer waits, and must see where the first one left the row."""

    def shelves():
        with scope(), tenant(a.shop):
            return [a.item in Item.cached.on_shelf.get(s) for s in (a.shelf, a.spare, a.third)]

    moved, may_commit = threading.Event(), threading.Event()

    def second():
        with transaction.atomic():
            Item.objects.filter(pk=a.item.pk).update(shelf=a.third)
            moved.set()
            assert may_commit.wait(30)

    waiting = {
        "postgresql": "SELECT count(*) FROM pg_locks WHERE NOT granted",
        "mysql": "SELECT count(*) FROM information_schema.processlist "
        "WHERE info LIKE 'UPDATE `app_item%'",
    }[connection.vendor]
    with ThreadPoolExecutor(1) as pool:
        with transaction.atomic(), connection.cursor() as cursor:
            Item.objects.filter(pk=a.item.pk).update(shelf=a.spare)
            result = pool.submit(second)
            wait_until(lambda: (cursor.execute(waiting), cursor.fetchone()[0])[1])
        assert moved.wait(30)
        assert shelves() == [False, True, False]
        may_commit.set()
        result.result()
    assert shelves() == [False, False, True]


@pytest.mark.stacks("postgres-redis", "mariadb-redis")
@pytest.mark.parametrize("by_subquery", [False, True], ids=["one more", "one for another"])
def test_a_row_that_comes_to_match_just_before_the_write(a, by_subquery):
    late = Item.objects.create(shop=a.shop, shelf=a.spare, code="late")
    Recall.objects.create(item=a.item)

    def on_the_spare_shelf():
        with scope(), tenant(a.shop):
            return Item.cached.on_shelf.get(a.spare)

    def come_to_match():
        Item.objects.filter(pk=late.pk).update(stock=1)
        Recall.objects.update(item=late)
        assert on_the_spare_shelf() == [late]

    def be_overtaken(execute, sql, *rest):
        if sql.startswith("UPDATE"):
            in_a_thread(come_to_match)
        return execute(sql, *rest)

    recalled = Exists(Recall.objects.filter(item=OuterRef("pk")))
    with connection.execute_wrapper(be_overtaken):
        Item.objects.filter(recalled if by_subquery else Q(stock=1)).update(shelf=a.third)
    assert on_the_spare_shelf() == []


@pytest.mark.stacks("postgres-redis", "mariadb-redis")
def test_an_update_doesnt_wait_for_locked_rows_that_it_only_scans(a):
    Item.objects.filter(pk=a.items[1].pk).update(slug="unindexed")

    def update_the_other():
        limit = (
            "lock_timeout = 1000"
            if connection.vendor == "postgresql"
            else ("innodb_lock_wait_timeout = 1")
        )
        connection.cursor().execute(f"SET {limit}")
        return Item.objects.filter(slug="unindexed").update(shelf=a.spare)

    with transaction.atomic():
        a.rename("locked")
        assert in_a_thread(update_the_other) == 1


@pytest.mark.stacks("postgres-redis", "postgres-embedded")
@pytest.mark.parametrize("level", ["READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"])
def test_a_load_from_an_old_snapshot_is_not_kept(a, level):
    other = a.items[1].pk
    with scope(), transaction.atomic(), connection.cursor() as cursor:
        cursor.execute(f"SET TRANSACTION ISOLATION LEVEL {level}")
        assert Item.objects.get(pk=other).name == "item"
        in_a_thread(lambda: Item.objects.filter(pk=other).update(name="newer"))
        assert name_of(a.shop, other) == Item.objects.get(pk=other).name
        a.rename("mine")
        assert a.read() == "mine"
    assert name_of(a.shop, other) == in_a_thread(lambda: name_of(a.shop, other)) == "newer"
    assert a.read_elsewhere() == "mine"


@pytest.mark.stacks("postgres-redis")
def test_a_commit_whose_answer_is_lost_still_invalidates(a, monkeypatch):
    real = connection._commit

    def lose_the_answer():
        real()
        raise OperationalError("connection lost")

    with monkeypatch.context() as patch, pytest.raises(OperationalError), transaction.atomic():
        a.rename("committed")
        patch.setattr(connection, "_commit", lose_the_answer)
    assert a.read() == a.read_elsewhere() == "committed"


@pytest.mark.stacks("sqlite-embedded")
def test_a_users_wrapper_comes_and_goes_without_removing_ours(a):
    seen = []
    connection.close()
    with connection.execute_wrapper(lambda run, sql, *rest: seen.append(sql) or run(sql, *rest)):
        a.rename("wrapped")
    a.rename("after")
    assert sum(sql.startswith('UPDATE "app_item"') for sql in seen) == 1
    assert a.read_elsewhere() == "after"
