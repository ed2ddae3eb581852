"""Oracle's MySQL, which unlike MariaDB has no RETURNING."""

import pytest
from django.db import connection, transaction
from django.db.models import Value
from django.db.models.functions import Lower

from django_cachecontract import tenant
from django_cachecontract.models import Outbox
from django_cachecontract.planning.changes import Change
from tests.app.models.faults import Ticket
from tests.app.models.operations import Parcel
from tests.faults.tools import drain, is_hit, new_ticket, read, warm, warm_on_redis
from tests.harness.factories import ShopFactory
from tests.operations import helpers

pytestmark = pytest.mark.stacks("mysql-redis")


def lane(shop_id):
    with tenant(shop_id):
        return sorted(ticket.text for ticket in Ticket.cached.in_lane.get(0))


def test_each_kind_of_write_reaches_another_process(stack):
    assert not connection.mysql_is_mariadb
    ticket, reader = new_ticket(), stack.process()
    shop, rows = ticket.shop_id, Ticket.objects.filter(shop=ticket.shop_id)
    ticket.text = "saved"
    upsert = {"update_conflicts": True, "update_fields": ["text"]}
    writes = [
        ticket.save,
        lambda: rows.update(text="updated"),
        lambda: new_ticket("created", shop),
        lambda: rows.bulk_create([Ticket(shop_id=shop, text="bulk") for _ in range(2)]),
        lambda: rows.bulk_create([Ticket(pk=ticket.pk, shop_id=shop, text="upsert")], **upsert),
        lambda: rows.bulk_update([ticket], ["text"]),
        transaction.atomic(lambda: rows.filter(text="bulk").update(lane=1)),
        lambda: rows.filter(text="created").delete(),
    ]
    for write in writes:
        reader.call(warm, ticket)
        reader.call(lane, shop)
        write()
        assert reader.call(read, ticket) == rows.get(pk=ticket.pk).text
        assert reader.call(lane, shop) == sorted(rows.filter(lane=0).values_list("text", flat=True))


def test_a_write_spares_other_tenants(stack):
    ticket, foreign = new_ticket(), new_ticket()
    warm_on_redis(foreign, "patient")
    ticket.save()
    new_ticket("created", ticket.shop_id)
    Ticket.objects.bulk_create(Ticket(shop_id=ticket.shop_id) for _ in range(1_000))
    assert is_hit(foreign, "patient")


def reported(write):
    """The primary keys in a write's outbox row, or None if it names none."""
    before = list(Outbox.objects.values_list("pk", flat=True))
    write()
    change = Change.decode(Outbox.objects.exclude(pk__in=before).get().payload)
    return {row[change.columns.index("id")] for row in change.rows} or None


@pytest.mark.parametrize("step", [1, 7])
def test_an_insert_reports_its_own_rows_or_none(stack, step):
    shop, rows = new_ticket().shop_id, Ticket.objects
    connection.cursor().execute(f"SET auto_increment_increment = {step}")
    stack.callback(connection.close)

    def insert(text, pks, **options):
        tickets = [Ticket(pk=pk, shop_id=shop, text=text) for pk in pks]
        return reported(lambda: rows.bulk_create(tickets, **options))

    def stored(text):
        return set(rows.filter(text=text).values_list("pk", flat=True))

    assert reported(lambda: new_ticket("one", shop)) == stored("one")
    assert insert("generated", [None] * 3) == stored("generated")
    assert insert("given", [500, "501"]) == {500, 501}
    assert insert("new", [502, 503], ignore_conflicts=True) == {502, 503}
    assert insert("partly new", [503, 504], ignore_conflicts=True) is None
    assert insert("upsert", [504], update_conflicts=True, update_fields=["text"]) is None
    assert insert(Lower(Value("X")), [600]) is None


def test_reading_an_insert_back_starts_no_snapshot_and_locks_no_gap(stack):
    stack.connect("default", OPTIONS={"isolation_level": "repeatable read"})
    ticket, other = new_ticket(), stack.raw_connection().cursor()
    other.execute("SET innodb_lock_wait_timeout = 1")
    with transaction.atomic():
        assert new_ticket("mine", ticket.shop_id).pk == ticket.pk + 1
        other.execute(f"UPDATE app_ticket SET text = 'later' WHERE id = {ticket.pk}")
        columns = "shop_id, lane, code, text"
        other.execute(f"INSERT INTO app_ticket ({columns}) VALUES ({ticket.shop_id}, 0, '', '')")
        assert Ticket.objects.get(pk=ticket.pk).text == "later"


def test_triggers_record_an_outside_write(stack):
    parcel = Parcel.objects.create(shop=ShopFactory(), code="a")
    key = ("app.Parcel.by_id", parcel.shop_id, parcel.pk)
    helpers.warm(*key)
    stack.raw_connection().cursor().execute("UPDATE app_parcel SET weight = 5")
    drain()
    assert helpers.read(*key)[0]["weight"] == 5
