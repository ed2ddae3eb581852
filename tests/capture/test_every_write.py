"""After any write, a warm reader in another process gives what the ORM gives."""

from collections.abc import Generator

import django
import pytest
from django.db import connection, transaction
from django.db.models import F, Value
from django.db.models.functions import Concat

from tests.app.models import catalog as models
from tests.app.models.catalog import (
    Brand,
    Cafe,
    Item,
    ItemProxy,
    Label,
    Maker,
    Pair,
    Place,
    Recall,
    Shelf,
    Slot,
)
from tests.catalog import cached_answers, differences, keys_of, stock_shop, true_answers

WRITES = {}


def write(function):
    WRITES[function.__name__] = function
    return function


def change(instance, update_fields=None, **values):
    for name, value in values.items():
        setattr(instance, name, value)
    instance.save(update_fields=update_fields)


def sql(text, params=None, *, many=False):
    with connection.cursor() as cursor:
        (cursor.executemany if many else cursor.execute)(text, params)


def items(**lookup):
    return Item.objects.filter(**lookup)


@write
def outdated_instance(a, b):
    items(pk=a.item.pk).update(shelf=a.spare)
    yield
    change(a.item, shelf=a.third)


@write
def upsert_that_moves_a_row(a, b):
    unique = {"unique_fields": ["shop", "code"]} if connection.vendor != "mysql" else {}
    rows = [Item(shop=a.shop, code=code, shelf=a.spare) for code in ("A", "NEW")]
    Item.objects.bulk_create(rows, update_conflicts=True, update_fields=["shelf"], **unique)


@write
def upsert_in_place(a, b):
    unique = {"unique_fields": ["shop", "code"]} if connection.vendor != "mysql" else {}
    rows = [Item(shop=a.shop, code="A", name="upserted")]
    Item.objects.bulk_create(rows, update_conflicts=True, update_fields=["name"], **unique)


@write
def bulk_update(a, b):
    for item in a.items:
        item.shelf, item.stock = a.spare, 5
    Item.objects.bulk_update(a.items, ["shelf", "stock"])


@write
def maker_becomes_trusted(a, b):
    Maker.objects.filter(pk=a.maker.pk).update(trusted=False)
    yield
    Maker.objects.filter(pk=a.maker.pk).update(trusted=True)


@write
def order_by_a_joined_column(a, b):
    other = Maker.objects.create(rank=1)
    change(a.items[2], maker=other)
    yield
    change(other, rank=-1)


@write
def another_tenants_row_is_joined(a, b):
    change(a.item, brand=b.brand, maker=b.maker)
    yield
    change(b.brand, name="renamed")
    change(b.maker, trusted=False)


@write
def a_missing_joined_row_appears(a, b):
    pk = a.label.pk
    a.label.delete()
    yield
    Label.objects.create(pk=pk, name="new")


@write
def savepoint_undone_and_kept(a, b):
    with transaction.atomic():
        change(a.items[0], name="kept")
        with pytest.raises(ZeroDivisionError), transaction.atomic():
            change(a.items[1], name="undone")
            raise ZeroDivisionError
        with transaction.atomic():
            change(a.items[2], shelf=a.spare)


@write
def transaction_by_hand(a, b):
    transaction.set_autocommit(False)
    change(a.item, name="by hand")
    transaction.commit()
    transaction.set_autocommit(True)


@write
def transaction_in_sql(a, b):
    sql("begin")
    change(a.item, name="in sql")
    sql("commit")


@write
def many_rows(a, b):
    Item.objects.bulk_create([Item(shop=a.shop, code=f"x{n}", shelf=a.spare) for n in range(600)])
    yield
    items(shop=a.shop).update(shelf=a.third)
    yield
    items(shop=a.shop, code__startswith="x").delete()


WRITES |= {
    "save": lambda a, b: change(a.item, name="saved"),
    "save a new key": lambda a, b: change(a.item, code="NEW"),
    "save null": lambda a, b: change(a.item, shelf=None),
    "create": lambda a, b: Item.objects.create(shop=a.shop, code="NEW", shelf=a.spare),
    "create with a pk": lambda a, b: Item.objects.create(pk=987_654, shop=a.shop, code="D"),
    "delete": lambda a, b: a.item.delete(),
    "move to another tenant": lambda a, b: change(a.item, shop=b.shop, code="NEW"),
    "move a whole tenant": lambda a, b: items(shop=a.shop).update(
        shop=b.shop, code=Concat(F("code"), Value("x"))
    ),
    "update_fields": lambda a, b: change(a.item, ["name"], name="x", shelf=a.spare),
    "only": lambda a, b: change(Item.objects.only("name").get(pk=a.item.pk), name="only"),
    "expression": lambda a, b: change(a.item, stock=F("stock") + 1),
    "generated key": lambda a, b: items(pk=a.item.pk).update(stock=5),
    "update a key with F": lambda a, b: items(shop=a.shop, code="A").update(
        code=Concat(F("code"), Value("x"))
    ),
    "update across a join": lambda a, b: items(shelf__name="a").update(shelf=None),
    "update with LIKE": lambda a, b: items(code__icontains="a").update(name="50%"),
    "update the primary key": lambda a, b: items(pk=a.items[1].pk).update(id=987_654),
    "update everything": lambda a, b: Item.objects.update(active=False),
    "bulk_create": lambda a, b: Item.objects.bulk_create(
        [Item(shop=each.shop, code="NEW", shelf=each.spare) for each in (a, b)]
    ),
    "bulk_create ignoring conflicts": lambda a, b: Item.objects.bulk_create(
        [Item(shop=a.shop, code=code) for code in ("A", "NEW")], ignore_conflicts=True
    ),
    "queryset delete": lambda a, b: items(code="B").delete(),
    "cascade": lambda a, b: a.shop.delete(),
    "set null": lambda a, b: a.shelf.delete(),
    "set null on a joined row": lambda a, b: a.brand.delete(),
    "related manager": lambda a, b: a.spare.item_set.add(a.item),
    "related manager clear": lambda a, b: a.shelf.item_set.clear(),
    "m2m add": lambda a, b: a.items[1].labels.add(a.label),
    "m2m reverse add": lambda a, b: b.label.item_set.add(a.items[2]),
    "m2m clear": lambda a, b: a.item.labels.clear(),
    "m2m target deleted": lambda a, b: a.label.delete(),
    "m2m target renamed": lambda a, b: Label.objects.filter(pk=a.label.pk).update(name="old"),
    "proxy": lambda a, b: change(ItemProxy.objects.get(pk=a.item.pk), name="proxy"),
    "parent": lambda a, b: change(Place.objects.get(pk=a.cafe.pk), name="bar"),
    "child": lambda a, b: change(a.cafe, seats=4),
    "child update of a parent's column": lambda a, b: Cafe.objects.update(name="bar"),
    "child delete": lambda a, b: a.cafe.delete(keep_parents=True),
    "composite key": lambda a, b: change(a.pair, text="changed"),
    "composite create": lambda a, b: Pair.objects.create(shop=a.shop, number=2),
    "composite move": lambda a, b: Pair.objects.filter(shop=a.shop).update(number=2),
    "joined row": lambda a, b: Brand.objects.filter(pk=a.brand.pk).update(name="joined"),
    "filtered-by generated column": lambda a, b: change(a.label, ["name"], name="longer"),
    "filtered-by row": lambda a, b: change(a.maker, trusted=False),
    "subquery": lambda a, b: Recall.objects.create(item=a.item),
    "declared dependency": lambda a, b: change(a.shelf, name="renamed"),
    "tenant path": lambda a, b: Shelf.objects.filter(pk=a.shelf.pk).update(shop=b.shop),
    "row with a tenant path": lambda a, b: Slot.objects.update(height=1),
    "middle of a tenant path": lambda a, b: change(a.slot, shelf=b.shelf),
    "raw": lambda a, b: sql("update app_item set name = 'raw'"),
    "raw with comments": lambda a, b: sql("/* x */\n UPDATE -- y\n app_item\tSET stock=2"),
    "raw with params": lambda a, b: sql("DELETE FROM app_peg WHERE id = %(id)s", {"id": a.peg.pk}),
    "raw executemany": lambda a, b: sql(
        "UPDATE app_item SET stock = %s WHERE id = %s", [(5, i.pk) for i in a.items], many=True
    ),
    "raw that looks like the ORM's": lambda a, b: sql(
        'UPDATE "app_item" SET "stock" = 5 where id = %s or "app_item"."id" = %s'.replace(
            '"', connection.ops.quote_name("x")[0]
        ),
        [a.item.pk, b.item.pk],
    ),
}

RAW_BY_VENDOR = {
    "postgres": [
        "WITH moved AS (UPDATE public.app_item SET stock = 2 RETURNING id) SELECT * FROM moved",
        "select 1; UPDATE ONLY APP_ITEM AS i SET stock = 5",
        "DO $$ BEGIN UPDATE app_item SET name = 'block'; END $$",
        "BEGIN; UPDATE app_item SET name = 'script'; COMMIT",
        "EXPLAIN ANALYZE UPDATE app_item SET name = 'explained'",
        "MERGE INTO app_item i USING app_brand b ON b.id = i.brand_id "
        "WHEN MATCHED THEN UPDATE SET name = b.name",
        "UPDATE U&\"app\\005fitem\" SET name = 'escaped'",
        "PREPARE rename_all AS UPDATE app_item SET name = md5(random()::text); EXECUTE rename_all",
        "EXECUTE rename_all",
        "EXPLAIN ANALYZE EXECUTE rename_all",
        "DO $$ BEGIN EXECUTE format('UPDATE %I SET stock = 1', 'app_' || 'item'); END $$",
        "SET TRANSACTION ISOLATION LEVEL SERIALIZABLE; UPDATE app_item SET stock = 2",
        "BEGIN; DO $x$ BEGIN UPDATE app_item SET stock = 5; END $x$; COMMIT",
        "TRUNCATE app_brand CASCADE",
    ],
    "sqlite": [
        "UPDATE [APP_ITEM] SET stock = 2",
        "UPDATE OR REPLACE main.'app_item' SET stock = 5",
        "WITH x AS (SELECT 1) UPDATE `app_item` SET name = 'cte'",
        "REPLACE INTO app_brand SELECT id, 'replaced', 1 FROM app_brand",
    ],
    "mariadb": [
        "UPDATE app_brand b JOIN app_item i ON i.brand_id = b.id SET i.name = b.name",
        "UPDATE `app_item` SET `stock` = 2 ORDER BY id LIMIT 1",
        "/*!50000UPDATE app_item SET stock = 5 */",
        "REPLACE app_pair SELECT shop_id, number, 'replaced' FROM app_pair",
        "SET STATEMENT max_statement_time = 60 FOR UPDATE app_item SET stock = 1",
        r"update app_item set name = 'it\'s; begin'",
        'update app_item set name = "text; begin"',
        "BEGIN NOT ATOMIC IF 1 THEN UPDATE app_item SET stock = 2; END IF; END",
        "TRUNCATE app_peg",
    ],
}


def check_steps(reader, keys, steps, name):
    """Each step must change some answer, and leave both warm readers with the right ones."""

    def answers():
        reader.start(cached_answers, keys)
        return cached_answers(keys), reader.result()

    before, _ = answers()
    for _ in steps:
        (own, others), truth = answers(), true_answers(keys)
        assert not differences(others, truth), name
        assert not differences(own, truth), name
        assert differences(before, truth), f"{name} changed nothing"
        before = truth


def steps_of(function, *args):
    """A write may be a generator, which yields wherever the readers should look."""
    result = function(*args)
    yield from result if isinstance(result, Generator) else ()
    yield


def check_writes(stack, names):
    reader = stack.process()
    for name in names:
        Item.objects.filter(pk=987_654).delete()
        with transaction.atomic():
            a, b = stock_shop(), stock_shop()
        check_steps(reader, keys_of(a, b), steps_of(WRITES[name], a, b), name)


@pytest.mark.stacks(
    "sqlite-embedded",
    "sqlite-redis",
    "postgres-embedded",
    "postgres-redis",
    "postgres-pgbouncer",
    "mariadb-redis",
)
def test_orm_writes(stack):
    check_writes(stack, WRITES)


@pytest.mark.stacks("postgres-redis")
def test_orm_writes_while_queries_are_logged(stack, settings):
    settings.DEBUG = True
    check_writes(stack, list(WRITES)[0::4])
    assert not any("cachecontract" in query["sql"] for query in connection.queries)


@pytest.mark.stacks("postgres-redis")
@pytest.mark.parametrize("options", [{"server_side_binding": True}, {"pool": True}], ids=str)
def test_orm_writes_with_other_driver_options(stack, options):
    stack.connect("default", OPTIONS=options)
    stack.callback(lambda: connection.close() or connection.close_pool())
    check_writes(stack, list(WRITES)[1::4])


@pytest.mark.stacks("postgres-embedded")
def test_writes_and_joins_with_too_many_rows_to_list(stack, monkeypatch):
    monkeypatch.setattr("django_cachecontract.capture.row_capture.base.MAX_ROWS", 1)
    monkeypatch.setattr("django_cachecontract.planning.query_dependencies.MAX_VALUES", 0)
    names = ["move a whole tenant", "bulk_update", "bulk_create", "joined row", "filtered-by row"]
    check_writes(stack, names)


def test_raw_sql_in_the_databases_own_spellings(stack):
    keys = keys_of(stock_shop(), stock_shop())
    reader = stack.process()
    for text in RAW_BY_VENDOR[stack.vendor]:
        check_steps(reader, keys, steps_of(sql, text), text)


if django.VERSION >= (6, 1):

    def ball_and_lid(ball, lid):
        return list(models.Ball.cached.by_id.get_many([ball])), models.Lid.cached.by_id.get(
            lid
        ).box_id

    def test_cascades_that_the_database_makes(stack):
        box = models.Box.objects.create()
        ball, lid = models.Ball.objects.create(box=box), models.Lid.objects.create(box=box)
        reader = stack.process()
        assert reader.call(ball_and_lid, ball.pk, lid.pk) == ([ball.pk], box.pk)
        box.delete()
        assert reader.call(ball_and_lid, ball.pk, lid.pk) == ([], None)
