"""What comes back equals what the ORM gives, and belongs to the caller alone."""

import datetime as dt
import re
import uuid
from decimal import Decimal

import pytest
from django.db import connection
from django.db.models import F
from django.utils.safestring import mark_safe

from django_cachecontract import InvalidKey, tenant
from django_cachecontract.operations.controls import purge
from tests.app.models.catalog import Brand, Diary, Greeting, Item, Sample, Tracked
from tests.catalog import plain, stock_shop
from tests.harness import loads
from tests.harness.factories import ShopFactory

MOMENT = dt.datetime(2024, 2, 29, 23, 59, 58, 123456, tzinfo=dt.UTC)
EVERYTHING = {
    "big": -(2**63),
    "binary": b"\x00\xff",
    "boolean": False,
    "char": "naïve ' %s \"",
    "date": MOMENT.date(),
    "datetime": MOMENT,
    "decimal": Decimal("100.500"),
    "duration": dt.timedelta(days=-1, microseconds=5),
    "email": "a@example.com",
    "file": "uploads/a.txt",
    "path": "a.txt",
    "float": 0.1,
    "address": "2001:db8::1",
    "json": {"a": [1, None, {"b": True}]},
    "small": 7,
    "slug": "a-b",
    "text": "line\nline",
    "time": MOMENT.time(),
    "url": "https://example.com/",
    "secret": "plain words",
}


def described(instance):
    values = plain(instance) | {"file": instance.file.name}
    return {name: (type(value).__name__, value) for name, value in values.items()}


def read_sample(pk):
    return described(Sample.cached.by_id.get(pk))


def test_every_built_in_field_in_every_tier(stack):
    for values in (EVERYTHING, {}, {"json": "text"}):
        pk = Sample.objects.create(**values).pk
        expected = described(Sample.objects.get(pk=pk))
        assert read_sample(pk) == read_sample(pk) == expected
        assert stack.process().call(read_sample, pk) == expected
    if stack.redis:
        client = stack.redis.client()
        stored = b"".join(client.get(key) for key in client.scan_iter("*by_id*"))
        assert b"sdrow nialp" in stored
        assert b"plain words" not in stored


def test_spellings_of_a_key_share_one_entry(stack):
    sample = Sample.objects.create(**EVERYTHING)
    spellings = {
        Sample.cached.by_id: [
            sample.pk,
            str(sample.pk).upper(),
            sample.pk.hex,
            sample,
            [sample.pk],
        ],
        Sample.cached.by_boolean: [False, 0, "False", "false", "0"],
        Sample.cached.by_char: [sample.char, mark_safe(sample.char)],
        Sample.cached.by_date: [sample.date, "2024-02-29", "2024-2-29"],
        Sample.cached.by_datetime: [MOMENT, "2024-03-01T01:59:58.123456+02:00"],
        Sample.cached.by_decimal: [Decimal("100.5"), "100.50", 100.5, "1.005e2"],
    }
    for reader, keys in spellings.items():
        with loads() as queries:
            assert all(reader.get(key) in (sample, [sample]) for key in keys), reader
        assert len(queries) == 1, reader
    sample.delete()
    for reader, keys in spellings.items():
        assert not any(reader.get_many(keys[:2]).values()), reader


@pytest.mark.stacks("sqlite-embedded", "postgres-redis")
def test_spellings_of_a_tenant_and_keys_that_match_nothing(stack):
    a = stock_shop()
    with loads() as queries:
        for shop in (a.shop, a.shop.pk, str(a.shop.pk), f" {a.shop.pk} "):
            with tenant(shop):
                for pk in (a.item.pk, str(a.item.pk), float(a.item.pk), Decimal(a.item.pk)):
                    assert Item.cached.by_id.get(pk) == a.item
    assert len(queries) == 1
    with tenant(a.shop):
        assert Item.cached.by_id.get_many([10**30, -(10**30), 0]) == {}
        with pytest.raises(Item.DoesNotExist):
            Item.cached.by_id.get(10**30)
        with pytest.raises(Item.DoesNotExist):
            Item.cached.by_code.get("' OR 1=1 --")


@pytest.mark.stacks("sqlite-embedded")
def test_bad_keys_name_the_contract_and_not_the_value(stack):
    a = stock_shop()
    bad = [(), (1, 2), ("hunter2",), (None,), (1.5,), (True,), (a.brand,), (Item(),), ({},)]
    with tenant(a.shop):
        for key in bad:
            with pytest.raises(InvalidKey, match=re.escape("app.Item.by_id")) as raised:
                Item.cached.by_id.get(*key)
            assert "hunter2" not in str(raised.value)
        for code in (object(), "a\0", "x" * 5000, b"A", "\ud800"):
            with pytest.raises(InvalidKey, match=re.escape("app.Item.by_code")):
                Item.cached.by_code.get(code)
        for keys in ("123", 5, None):
            with pytest.raises(InvalidKey, match="list of keys"):
                Item.cached.by_id.get_many(keys)
    for wrong in (a.item, "a-slug", uuid.uuid4()):
        with pytest.raises(InvalidKey, match="tenant"), tenant(wrong):
            Item.cached.by_id.get(1)


@pytest.mark.stacks("sqlite-embedded", "postgres-redis")
class TestCopies:
    @pytest.fixture
    def a(self, stack):
        a = stock_shop()
        Item.objects.update(extras={"sizes": [1]})
        with tenant(a.shop):
            yield a

    def test_changing_one_affects_no_other(self, a):
        for _ in range(3):
            item, items = Item.cached.by_code.get("A"), Item.cached.on_shelf.get(a.shelf)
            counts = Item.cached.shelves.get()
            assert (item.name, item.extras, item.brand.name) == ("item", {"sizes": [1]}, "brand")
            assert (items, counts, item._state.adding) == (a.items, {"a": 3}, False)
            item.name = item.brand.name = "mine"
            item.extras["sizes"].append(2)
            items.clear()
            counts.clear()

    def test_constructors_and_receivers_run(self, a):
        pk = Tracked.objects.create(name="first").pk
        for _ in range(2):
            tracked = Tracked.cached.by_id.get(pk)
            assert (tracked.first_name, tracked.seen) == ("first", True)


@pytest.mark.stacks("sqlite-embedded", "postgres-redis")
def test_a_loader_follows_whatever_it_reads(stack):
    a = stock_shop()

    def raw(rows):
        with connection.cursor() as cursor:
            cursor.execute("select count(*) from app_greeting g, APP_BRAND")
            return cursor.fetchone()[0]

    def one_tenants_items(rows):
        with tenant(a.shop):
            return Item.cached.by_id.get(a.item.pk).stock

    for read in [
        lambda rows: Brand.objects.count(),
        lambda rows: Greeting.objects.count(),
        lambda rows: rows.filter(pk__in=Greeting.objects.values("pk")).count(),
        lambda rows: Brand.objects.all(),
        lambda rows: Diary.objects.count(),
        one_tenants_items,
        raw,
    ]:
        Greeting.loader = staticmethod(read)
        purge("app.Greeting.custom")
        for model in (Brand, Greeting, Diary):
            Greeting.cached.custom.get(), Greeting.cached.custom.get()
            model.objects.create()
            Item.objects.update(stock=F("stock") + 1)
            assert repr(Greeting.cached.custom.get()) == repr(read(Greeting.objects.all()))

    purge("app.Greeting.custom")
    Greeting.loader = staticmethod(lambda rows: lambda: None)
    with pytest.raises(TypeError, match=r"app\.Greeting\.custom.*pickled"):
        Greeting.cached.custom.get()


def test_a_loader_inherits_what_its_cached_reads_depend_on(stack):
    ShopFactory()
    tracked = Tracked.objects.create(name="first")
    Tracked.cached.by_id.get(tracked.pk)
    Greeting.loader = staticmethod(
        lambda rows: (rows.count(), Tracked.cached.by_id.get(tracked).name)
    )
    assert Greeting.cached.custom.get() == (0, "first")
    with loads() as queries:
        assert Greeting.cached.custom.get() == (0, "first")
    assert queries == []
    Tracked.objects.update(name="second")
    assert Greeting.cached.custom.get() == (0, "second")
