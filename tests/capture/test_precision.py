"""A write costs only the entries that it could have changed, and leaves a bounded record."""

import tracemalloc
from contextlib import nullcontext
from unittest import mock

import pytest
from django.db import connection, transaction
from django.db.models import F, TextField
from django.db.models.deletion import Collector
from django.db.models.fields.json import KT
from django.db.models.functions import Coalesce

from django_cachecontract import tenant
from django_cachecontract.capture import recording
from django_cachecontract.capture.row_capture.base import MAX_PAYLOAD
from django_cachecontract.freshness import table_facts
from django_cachecontract.freshness.database import open_database
from django_cachecontract.models import Outbox
from django_cachecontract.planning.changes import Change
from django_cachecontract.tasks import drain_outbox
from tests.app.models.catalog import (
    Brand,
    Item,
    Maker,
    Peg,
    Recall,
    Sample,
    Scrap,
    Shelf,
    Slot,
)
from tests.catalog import cached_answers, differences, keys_of, stock_shop, true_answers
from tests.harness import loads


def count_loads(keys, shop):
    with loads() as queries:
        cached_answers(keys, [shop])
    return len(queries)


def upsert(a):
    unique = {"unique_fields": ["shop", "code"]} if connection.vendor != "mysql" else {}
    rows = [Item(shop=a.shop, code="B", shelf=a.third)]
    Item.objects.bulk_create(rows, update_conflicts=True, update_fields=["shelf"], **unique)


def test_one_tenants_writes_cost_another_nothing(stack):
    a, b = stock_shop(), stock_shop()
    keys = keys_of(b)
    nested = Coalesce(KT("extras__a__b"), "code", output_field=TextField())
    writes = [
        a.item.save,
        a.brand.save,
        a.maker.save,
        a.shelf.save,
        lambda: Item.objects.filter(pk=a.item.pk).update(shelf=a.spare, stock=F("stock") + 1),
        lambda: Item.objects.filter(shop=a.shop, stock__gte=0).update(active=False),
        lambda: Item.objects.filter(pk=a.item.pk).update(slug=nested),
        lambda: Item.objects.bulk_update(a.items, ["shelf", "code"]),
        lambda: Item.objects.bulk_create(Item(shop=a.shop, code=f"x{n}") for n in range(400)),
        lambda: Item.objects.bulk_create(Item(shop=a.shop, code=f"y{n}") for n in range(400)),
        lambda: Item.objects.filter(shop=a.shop).update(name="too many to list"),
        lambda: upsert(a),
        a.brand.delete,
        drain_outbox,
    ]
    reader = stack.process()
    assert reader.call(count_loads, keys, b.shop.pk)
    for index, write in enumerate(writes):
        write()
        assert reader.call(count_loads, keys, b.shop.pk) == 0, index


def test_a_write_spares_the_tenants_other_keys(stack):
    a = stock_shop()
    other = Item.objects.create(shop=a.shop, shelf=a.spare, code="other")

    def read():
        with tenant(a.shop):
            Item.cached.by_id.get(other.pk)
            Item.cached.on_shelf.get(a.spare)
            Slot.cached.by_id.get(a.slot.pk)

    read()
    a.item.save()
    Shelf.objects.create(shop=a.shop)
    Brand.objects.create()
    with loads() as queries:
        read()
    assert queries == []


def test_what_no_contract_reads_leaves_no_trace(stack):
    a = stock_shop()
    keys = keys_of(a)
    cached_answers(keys)
    rows = Outbox.objects.count()
    Maker.objects.update(notes="unread")
    Scrap.objects.create().delete()
    Item.objects.filter(pk=0).update(name="no such row")
    with connection.cursor() as cursor:
        cursor.execute("update app_scrap set text = 'app_items'")
        cursor.execute("select replace(name, 'a', 'b') from app_item")
    assert (Outbox.objects.count(), count_loads(keys, a.shop.pk)) == (rows, 0)
    for model in (Scrap, Peg, Recall):
        assert Collector("default").can_fast_delete(model.objects.all())


@pytest.mark.stacks("postgres-redis")
def test_a_million_row_update_makes_one_small_row_in_bounded_memory(stack):
    a = stock_shop()
    raw = stack.raw_connection()
    raw.execute("SET session_replication_role = replica")
    stack.callback(raw.execute, "TRUNCATE app_slot CASCADE")
    raw.execute(
        "INSERT INTO app_slot (shelf_id, height) SELECT %s, 5 FROM generate_series(1, 1000000)",
        [a.spare.pk],
    )
    with tenant(a.shop):
        assert Slot.cached.by_id.get(a.slot.pk).height == 0
        marks = list(Outbox.objects.values_list("mark", flat=True))
        tracemalloc.start()
        assert Slot.objects.update(height=1) == 1_000_001
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert Slot.cached.by_id.get(a.slot.pk).height == 1
    [row] = Outbox.objects.exclude(mark__in=marks)
    assert len(row.payload) < 200
    assert peak < 2_000_000


@pytest.mark.stacks("postgres-redis")
@pytest.mark.parametrize("moves", [False, True])
@pytest.mark.parametrize("is_known", [True, False], ids=["known", "dropped a moment ago"])
def test_a_unique_key_that_the_database_doesnt_enforce(stack, moves, is_known, monkeypatch):
    monkeypatch.setattr(table_facts, "CHECK_EVERY", 0 if is_known else 3600)
    a = stock_shop()
    Item.objects.update(name="item")
    constraints = connection.introspection.get_constraints(connection.cursor(), "app_item")
    [name] = [n for n, c in constraints.items() if c["columns"] == ["shop_id", "code"]]
    stack.raw_connection().execute(f"ALTER TABLE app_item DROP CONSTRAINT {name}")
    restore = f"ALTER TABLE app_item ADD CONSTRAINT {name} UNIQUE (shop_id, code)"
    stack.callback(stack.raw_connection().execute, f"TRUNCATE app_item CASCADE; {restore}")
    twins = [Item.objects.create(shop=a.shop, code="twin", shelf=s) for s in (a.spare, a.third)]

    def read():
        with tenant(a.shop):
            names = [Item.cached.by_id.get(twin.pk).name for twin in twins]
            return names, [twin in Item.cached.on_shelf.get(twin.shelf_id) for twin in twins]

    assert read() == read() == (["item", "item"], [True, True])
    values = {"name": "new", **({"shelf": None} if moves else {})}
    with transaction.atomic() if is_known else nullcontext():
        assert Item.objects.filter(shop=a.shop, code="twin").update(**values) == 2
    assert read() == (["new", "new"], [not moves] * 2)


@pytest.mark.stacks("postgres-redis")
def test_one_row_of_values_that_stands_for_several(stack):
    a = stock_shop()
    with tenant(a.shop), transaction.atomic(), connection.cursor() as cursor:
        assert Slot.cached.by_height.get(8) == []
        sql = 'INSERT INTO "app_slot" ("shelf_id", "height") VALUES (%s, generate_series(7, 9))'
        cursor.execute(sql, [a.shelf.pk])
        assert (cursor.rowcount, len(Slot.cached.by_height.get(8))) == (3, 1)


@pytest.mark.stacks("postgres-redis")
def test_an_index_with_another_collation_doesnt_make_a_key_unique(stack):
    raw = stack.raw_connection()
    stack.callback(raw.execute, "DROP TABLE words; DROP COLLATION any_case")
    raw.execute(
        "CREATE COLLATION any_case (provider = icu, locale = 'und-u-ks-level2', deterministic = "
        "false); CREATE TABLE words (id int PRIMARY KEY, a text COLLATE any_case, b text UNIQUE);"
        'CREATE UNIQUE INDEX ON words (a COLLATE "C");'
        "CREATE UNIQUE INDEX ON words (a) WHERE id > 0"
    )
    database, state = open_database("default")
    assert database.table(state, "words").unique_keys == {frozenset(["id"]), frozenset(["b"])}


@pytest.mark.stacks("mariadb-redis")
def test_a_column_that_is_padded_with_zeros(stack):
    a, raw = stock_shop(), stack.raw_connection().cursor()
    stack.callback(raw.execute, "ALTER TABLE app_slot MODIFY height int NOT NULL")
    connection.cursor().execute("ALTER TABLE app_slot MODIFY height int(5) zerofill NOT NULL")
    marks = list(Outbox.objects.values_list("mark", flat=True))
    assert Slot.objects.filter(pk=a.slot.pk).update(height=3) == 1
    change = Change.decode(Outbox.objects.exclude(mark__in=marks).get().payload)
    assert set(change.rows) == {(a.slot.pk, 0), (a.slot.pk, 3)}
    with mock.patch.object(Change, "decode", side_effect=ValueError):
        assert Slot.objects.filter(pk=a.slot.pk).update(height=4) == 1
    with tenant(a.shop):
        assert Slot.cached.by_id.get(a.slot.pk).height == 4


@pytest.mark.stacks("sqlite-embedded", "postgres-redis")  # MariaDB ignores this column's case.
@pytest.mark.parametrize("code", ["it's", 'a "b" \\ c', "100% ],[", "żółć 🙂", " ", ""])
def test_a_key_is_recorded_as_it_is_spelled(stack, code):
    a = stock_shop()
    for rows in (Item.objects.filter(pk=a.item.pk), Item.objects.filter(pk__gte=0, code=code)):
        marks = list(Outbox.objects.values_list("mark", flat=True))
        assert rows.update(code=code) == 1
        change = Change.decode(Outbox.objects.exclude(mark__in=marks).get().payload)
        assert code in {row[change.columns.index("code")] for row in change.rows}


@pytest.mark.stacks("sqlite-embedded")
def test_long_keys_dont_make_a_long_outbox_row(stack):
    Sample.objects.create()  # A first write may list watches, which adds outbox rows.
    marks = list(Outbox.objects.values_list("mark", flat=True))
    Sample.objects.create(char="x" * MAX_PAYLOAD)
    assert len(Outbox.objects.exclude(mark__in=marks).get().payload) < 200


def test_a_long_transaction_stops_listing_rows(stack, monkeypatch):
    monkeypatch.setattr(recording, "MAX_ROWS_PER_TRANSACTION", 5)
    a = stock_shop()
    keys = keys_of(a)
    cached_answers(keys)
    rows = Outbox.objects.count()
    with transaction.atomic():
        for n in range(50):
            Item.objects.filter(pk=a.item.pk).update(name=str(n))
        Item.objects.filter(pk=a.items[1].pk).update(shelf=a.spare)
    assert Outbox.objects.count() - rows < 10
    assert not differences(cached_answers(keys), true_answers(keys))


@pytest.mark.stacks("postgres-redis", "sqlite-embedded")
def test_the_stored_format(stack):
    """Rows that a release wrote must open in every later one, so this may only grow."""
    a = stock_shop()
    marks = list(Outbox.objects.values_list("mark", flat=True))
    Slot.objects.filter(pk=a.slot.pk).update(height=3)
    change = Change.decode(Outbox.objects.exclude(mark__in=marks).get().payload)
    rows = {tuple(map(int, row)) for row in change.rows}
    assert (change.table, change.verb, change.changed) == ("app_slot", "UPDATE", ("height",))
    assert (change.columns, rows) == (("id", "height"), {(a.slot.pk, 0), (a.slot.pk, 3)})
