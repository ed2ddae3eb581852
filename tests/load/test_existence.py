"""The existence filter spares the database keys that aren't there, and never denies a row."""

import random
from contextlib import contextmanager, nullcontext, suppress

import pytest
from asgiref.sync import async_to_sync
from django.db import OperationalError, connection, transaction

from django_cachecontract import scope, tenant
from django_cachecontract.reads import existence
from tests.app.models.resilience import Quote, QuoteNote, Spare, Tariff
from tests.harness.crowds import advance, events, in_thread, results
from tests.harness.factories import ShopFactory

pytestmark = pytest.mark.stacks("postgres-redis", "sqlite-embedded")


def exists(shop_id, code, how="sync"):
    reader = Spare.cached.by_code
    with scope(), tenant(shop_id):
        return bool((reader.get_many if how == "sync" else async_to_sync(reader.aget_many))([code]))


def probe(shop_id, prefix, count, how="sync"):
    assert not any(exists(shop_id, f"{prefix}{n}", how) for n in range(count))


def create(shop_id, code):
    Spare.objects.create(shop_id=shop_id, code=code)


def insert_by_hand(shop_id, code, cursor=None):
    sql = f"INSERT INTO app_spare (shop_id, code, name, bin) VALUES ({shop_id}, '{code}', '', 0)"
    (cursor or connection.cursor()).execute(sql)


WRITES = [
    create,
    insert_by_hand,
    lambda shop_id, code: Spare.objects.bulk_create([Spare(shop_id=shop_id, code=code)]),
    lambda shop_id, code: Spare.objects.filter(name="old", code="first").update(code=code),
    lambda shop_id, code: Spare.objects.filter(
        pk=Spare.objects.create(shop=ShopFactory(), code=code).pk
    ).update(shop=shop_id),
]


@pytest.mark.stacks("postgres-redis")
def test_10000_absent_keys_cause_under_200_loads(stack, spare, server_log):
    Spare.objects.bulk_create(Spare(shop=spare.shop, code=f"real{n}") for n in range(2000))
    process = stack.process()
    process.start(probe, spare.shop_id, "theirs", 1000, "async")
    probe(spare.shop_id, "ours", 9000)
    process.result()
    assert server_log.loads < 200
    with tenant(spare.shop):
        assert len(Spare.cached.by_code.get_many(f"real{n}" for n in range(2000))) == 2000


def test_no_kind_of_write_is_denied(spare, how):
    for n, write in enumerate(WRITES):
        probe(spare.shop_id, f"before{n}-", 45)
        denied = events("by_code")["filtered"]
        assert not exists(spare.shop_id, f"code{n}", how=how)
        probe(spare.shop_id, f"again{n}-", 3)
        assert events("by_code")["filtered"] > denied
        write(spare.shop_id, f"code{n}")
        assert exists(spare.shop_id, f"code{n}", how=how)


def test_another_processs_row_is_not_denied(stack, spare):
    probe(spare.shop_id, "absent", 30)
    stack.process().call(create, spare.shop_id, "theirs")
    assert exists(spare.shop_id, "theirs")


def test_a_transactions_own_rows_are_seen_and_its_deletions_arent_built_in(spare):
    with suppress(ZeroDivisionError), transaction.atomic():
        spare.delete()
        probe(spare.shop_id, "inside", 30)
        raise ZeroDivisionError
    assert exists(spare.shop_id, "first")
    probe(spare.shop_id, "outside", 30)
    with transaction.atomic():
        create(spare.shop_id, "mine")
        assert exists(spare.shop_id, "mine")


@pytest.mark.stacks("postgres-redis")
def test_a_row_created_during_the_build_is_not_denied(spare, loader):
    probe(spare.shop_id, "absent", existence.MISSES_BEFORE_BUILDING - 1)
    loader.hold_next().open()
    build = loader.hold_next()
    builder = in_thread(exists, spare.shop_id, "last straw")
    build.reached()
    create(spare.shop_id, "meanwhile")
    build.open()
    results([builder])
    assert events("by_code")["filter_builds"] == 1
    assert exists(spare.shop_id, "meanwhile")


def test_it_is_rebuilt_within_ttl_even_among_real_keys(stack, spare, loader):
    Spare.objects.bulk_create(Spare(shop=spare.shop, code=f"real{n}") for n in range(50))
    probe(spare.shop_id, "absent", 30)
    insert_by_hand(spare.shop_id, "outside", stack.raw_connection().cursor())
    advance(3600)
    assert exists(spare.shop_id, "outside")
    for n in range(25):
        assert exists(spare.shop_id, f"real{n}") and exists(spare.shop_id, f"real{n + 25}")
        assert not exists(spare.shop_id, f"later{n}")
    assert events("by_code")["filter_builds"] == 2


def test_a_filter_answers_only_for_its_tenant(spare):
    other = Spare.objects.create(shop=ShopFactory(), code="other")
    probe(spare.shop_id, "absent", 30)
    assert not exists(spare.shop_id, "other")
    assert exists(other.shop_id, "other")


def test_it_steps_aside_for_too_many_keys(spare, monkeypatch):
    monkeypatch.setattr(existence, "MAX_KEYS", 2)
    codes = [f"real{n}" for n in range(5)]
    Spare.objects.bulk_create(Spare(shop=spare.shop, code=code) for code in codes)
    probe(spare.shop_id, "absent", 50)
    assert [events("by_code")[name] for name in ("filter_builds", "filtered")] == [1, 0]
    assert all(exists(spare.shop_id, code) for code in codes)


@pytest.mark.stacks("mariadb-redis")
def test_it_steps_aside_where_two_spellings_are_one_key(spare):
    probe(spare.shop_id, "absent", 30)
    assert exists(spare.shop_id, "FIRST")


def test_it_steps_aside_where_a_join_decides_the_tenant(spare):
    note = QuoteNote.objects.create(quote=Quote.objects.create(shop=ShopFactory()))
    with tenant(spare.shop):
        assert not QuoteNote.cached.by_id.get_many(range(-30, 0))
        Quote.objects.update(shop=spare.shop)
        assert QuoteNote.cached.by_id.get(note.pk) == note


def test_it_agrees_with_the_database_in_any_order_of_events(spare, monkeypatch):
    monkeypatch.setattr(existence, "MISSES_BEFORE_BUILDING", 2)
    choose, present = random.Random(4), set()
    for _ in range(400):
        code, action = f"code{choose.randrange(60)}", choose.random()
        if action < 0.7:
            assert exists(spare.shop_id, code) == (code in present)
        elif action < 0.75:
            advance(choose.choice([40, 4000]))
        elif code in present:
            Spare.objects.filter(code=code).delete()
            present.remove(code)
        else:
            choose.choice(WRITES[:3])(spare.shop_id, code)
            present.add(code)
    assert events("by_code")["filtered"] > 20


@pytest.mark.stacks("postgres-redis", "postgres-embedded")
def test_it_is_built_in_requests_that_have_written_to_other_tables(spare):
    for n in range(30):
        with transaction.atomic():
            ShopFactory()
            assert not exists(spare.shop_id, f"absent{n}")
    assert events("by_code")["filter_builds"] == 1


@contextmanager
def in_place_of_builds(statement):
    builds = []

    def replace(execute, sql, params, *args):
        if sql.endswith(f"LIMIT {existence.MAX_KEYS + 1}"):
            builds.append(sql)
            sql, params = statement, ()
        return execute(sql, params, *args)

    with connection.execute_wrapper(replace):
        yield builds


@pytest.mark.stacks("postgres-redis", "postgres-embedded")
@pytest.mark.parametrize("block", [nullcontext, transaction.atomic])
def test_a_build_that_fails_fails_no_read_and_is_not_soon_repeated(spare, block, caplog):
    with in_place_of_builds("SELECT 1 / 0") as builds, block():
        probe(spare.shop_id, "absent", 100)
        assert exists(spare.shop_id, "first")
    assert len(builds) == events("by_code")["filter_failures"] == 1
    assert "app.Spare.by_code" in caplog.text


@pytest.mark.stacks("postgres-redis")
def test_a_build_that_loses_the_transaction_says_so(spare):
    hang_up = in_place_of_builds("SELECT pg_terminate_backend(pg_backend_pid())")
    with pytest.raises(OperationalError), hang_up, transaction.atomic():
        probe(spare.shop_id, "absent", existence.MISSES_BEFORE_BUILDING)


def test_tenants_that_push_out_each_others_filters_dont_keep_building(spare, monkeypatch):
    monkeypatch.setattr(existence, "MAX_BYTES", 3000)  # Room for one.
    monkeypatch.setattr(existence, "KEYS_PER_MISS", 1)
    shops = [spare.shop, ShopFactory()]
    Spare.objects.bulk_create(Spare(shop=shop, code=n) for shop in shops for n in range(100))
    for turn in range(3):
        for shop in shops:
            probe(shop.pk, f"turn{turn}-", 25)
    assert events("by_code")["filter_builds"] == 2


def test_a_field_that_stores_something_other_than_its_value(spare):
    Tariff.objects.create(shop=spare.shop, code="abc", weight=1)
    with tenant(spare.shop):
        for n in range(30):
            assert not Tariff.cached.by_code.get_many([f"absent{n}"])
        assert list(Tariff.cached.by_code.get_many(["cba", "abc"])) == ["abc"]
