"""A bare save() of a copy is Django's own if the row is unchanged, and raises if it isn't."""

import pickle
from copy import copy, deepcopy
from decimal import Decimal

import pytest
from asgiref.sync import async_to_sync
from django.db import DatabaseError, connection, transaction
from django.db.models import F
from django.test.utils import CaptureQueriesContext

from django_cachecontract import StaleCopy, bypass, tenant
from tests.app.models.catalog import Brand, Cafe, Item, Sample, Tracked
from tests.app.models.copies import Careless, Invoice, Scan
from tests.catalog import stock_shop
from tests.reads.test_values import EVERYTHING

pytestmark = pytest.mark.stacks("sqlite-embedded", "postgres-redis")


@pytest.fixture
def a(stack):
    a = stock_shop()
    Item.objects.update(extras={"sizes": [1]})
    with tenant(a.shop):
        yield a


def read():
    return Item.cached.by_code.get("A")


def outdated():
    item = read()
    Item.objects.update(name="newer", stock=9)
    return item


def stored(*fields):
    return Item.objects.values_list(*fields).get(code="A")


def updates(instance):
    with CaptureQueriesContext(connection) as seen:
        instance.save()
    return [query["sql"] for query in seen if "UPDATE" in query["sql"]]


def test_an_unchanged_row_is_saved_as_django_would(stack):
    pk = Invoice.objects.create(quantity=2).pk
    assert updates(Invoice.cached.by_id.get(pk)) == updates(Invoice.objects.get()) != []


@pytest.mark.stacks("sqlite-embedded", "postgres-redis", "mariadb-redis")
def test_no_built_in_field_looks_changed(stack):
    pk = Sample.objects.create(**EVERYTHING).pk
    for travel in (lambda same: same, deepcopy, lambda it: pickle.loads(pickle.dumps(it))):
        sample = travel(Sample.cached.by_id.get(pk))
        sample.small += 1
        sample.save()
    assert Sample.objects.get().small == EVERYTHING["small"] + 3


@pytest.mark.parametrize("change", [{"image": b"\x00\xfe"}, {"embedding": "1 3"}])
def test_buffers_and_arrays_are_compared_by_their_contents(stack, change):
    pk = Scan.objects.create().pk
    scan = Scan.cached.by_id.get(pk)
    scan.title = "new"
    scan.save()
    assert Scan.objects.get().title == "new"
    scan = Scan.cached.by_id.get(pk)
    Scan.objects.update(**change)
    with pytest.raises(StaleCopy, match=rf"since, in {next(iter(change))}\."):
        scan.save()


def test_a_changed_row_raises_and_nothing_is_written(a):
    item = outdated()
    item.active = False
    for save in (item.save, async_to_sync(item.asave), item.save_base):
        with pytest.raises(StaleCopy, match=r"in name, stock\..*update_fields.*refresh_from_db"):
            save()
    assert stored("name", "stock", "active") == ("newer", 9, True)
    assert issubclass(StaleCopy, DatabaseError)


def test_a_refusal_leaves_the_transaction_usable(a):
    item = outdated()
    with transaction.atomic():
        with pytest.raises(StaleCopy):
            item.save()
        item.save(update_fields=["stock"])
    assert stored("name", "stock") == ("newer", 1)


def test_true_in_json_is_not_one(a):
    item = read()
    Item.objects.update(extras={"sizes": [True]})
    with pytest.raises(StaleCopy, match="in extras"):
        item.save()


def test_a_deleted_row_is_not_brought_back_but_can_be_cloned(a):
    item = read()
    Item.objects.filter(pk=item.pk).delete()
    with pytest.raises(StaleCopy, match="deleted"):
        item.save()
    assert Item.objects.count() == 2
    item.pk = None
    item.save()
    assert stored("name") == ("item",)


def test_edits_in_place_expressions_and_receivers_are_saved(a):
    item = read()
    item.extras["sizes"].append(2)
    item.stock, item.name = F("stock") + 1, "slugged"
    item.save()
    assert stored("extras", "stock", "slug") == ({"sizes": [1, 2]}, 2, "slugged")


@pytest.mark.parametrize("value", [5, "5", F("stock") + 4])
def test_its_own_partial_saves_are_not_a_change(a, value):
    item = read()
    item.stock = value
    item.extras["sizes"].append(2)
    item.save(update_fields=["stock", "extras", "touched"])
    item.stock = 6
    item.extras["sizes"].pop()
    item.save()
    assert stored("stock", "extras") == (6, {"sizes": [1]})


@pytest.mark.parametrize("change", [{"name": "newer"}, {"stock": 70}])
def test_it_is_still_guarded_after_a_partial_save(a, change):
    item = read()
    item.stock = 5
    item.save(update_fields=["stock"])
    Item.objects.update(**change)
    with pytest.raises(StaleCopy, match=f"in {next(iter(change))}\\."):
        item.save()


def test_a_partial_save_that_was_rolled_back_is_not_a_change(a):
    item = read()
    with transaction.atomic():
        item.stock = 5
        item.save(update_fields=["stock"])
        transaction.set_rollback(True)
    item.save()
    assert stored("stock") == (5,)


def test_a_value_that_the_database_rounds_is_not_a_change(stack):
    invoice = Invoice.cached.by_id.get(Invoice.objects.create().pk)
    invoice.price = Decimal("1.2345")
    invoice.save(update_fields=["price"])
    invoice.save()
    assert Invoice.objects.get().price == Decimal("1.23")


@pytest.mark.parametrize("renew", ["save", "refresh_from_db"])
def test_a_full_save_or_refresh_makes_it_ordinary(a, renew):
    item = read()
    getattr(item, renew)()
    Item.objects.update(name="newer")
    item.save()
    assert stored("name") == ("item",)


def test_a_partial_refresh_renews_only_its_columns(a):
    item = outdated()
    item.refresh_from_db(fields=iter(["name"]))
    with pytest.raises(StaleCopy, match=r"in stock\."):
        item.save()
    item.refresh_from_db(from_queryset=Item.objects.only("active"))
    with pytest.raises(StaleCopy, match=r"in stock\."):
        item.save()
    item.refresh_from_db(None, ["stock"])
    item.save()
    assert stored("name", "stock") == ("newer", 9)


def test_a_deferred_copy_compares_what_it_holds(stack):
    Invoice.objects.create(quantity=1, note="old")
    untouched, looked_at = Invoice.cached.brief.get(), Invoice.cached.brief.get()
    Invoice.objects.update(note="new")
    untouched.save()
    assert looked_at.note == "new"
    Invoice.objects.update(quantity=2)
    with pytest.raises(StaleCopy, match="in quantity"):
        looked_at.save()
    assert Invoice.objects.values_list("quantity", "note").get() == (2, "new")


def test_a_save_that_drops_the_callers_fields_is_guarded(stack):
    row = Careless.cached.by_id.get(Careless.objects.create().pk)
    Careless.objects.update(right=1)
    with pytest.raises(StaleCopy, match="in right"):
        row.save(update_fields=["left"])


def test_joined_pickled_and_computed_copies_are_guarded_too(a):
    item = read()
    tracked = Tracked.cached.by_id.get(Tracked.objects.create(name="first").pk)
    cafe, computed = Cafe.cached.by_id.get(a.cafe.pk), Item.cached.first.get(a.shelf)
    copies = [item.brand, pickle.loads(pickle.dumps(item)), copy(item), cafe, computed, tracked]
    for model in (Item, Brand, Cafe, Tracked):
        model.objects.update(name="newer")
    for each in copies:
        with pytest.raises(StaleCopy, match="in name"):
            each.save()
        assert type(each).objects.get(pk=each.pk).name == "newer"


def save_it(instance):
    instance.save()


def test_the_guard_travels_to_a_process_that_never_read_the_model(a, stack):
    with pytest.raises(StaleCopy, match="in name"):
        stack.process().call(save_it, outdated())


def test_the_database_being_written_is_the_one_compared(stack):
    stack.connect("other")
    invoice = Invoice.objects.create(quantity=1)
    Invoice.cached.by_id.get(invoice.pk).save(using="other")
    Invoice.objects.using("other").update(quantity=2)
    with pytest.raises(StaleCopy, match="in quantity"):
        Invoice.cached.by_id.get(invoice.pk).save(using="other")


def test_update_fields_and_bypass_save_as_ever(a):
    with bypass():
        ordinary = read()
    outdated().save(update_fields=["stock"])
    assert stored("name", "stock") == ("newer", 1)
    Brand.objects.update(name="newer")
    ordinary.save()
    ordinary.brand.save()
    assert (stored("name"), Brand.objects.get().name) == (("item",), "brand")


def test_assignment_is_not_hooked(a):
    read()
    assert Item.__setattr__ is object.__setattr__
