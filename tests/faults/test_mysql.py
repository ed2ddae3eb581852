"""Oracle's MySQL, which unlike MariaDB has no RETURNING."""

import pytest
from django.db import connection, transaction

from django_cachecontract import tenant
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


def test_an_update_spares_other_tenants_but_an_insert_invalidates_the_table(stack):
    ticket, foreign = new_ticket(), new_ticket()
    warm_on_redis(foreign, "patient")
    ticket.save()
    assert is_hit(foreign, "patient")
    new_ticket("created", ticket.shop_id)
    assert not is_hit(foreign, "patient")


def test_triggers_record_an_outside_write(stack):
    parcel = Parcel.objects.create(shop=ShopFactory(), code="a")
    key = ("app.Parcel.by_id", parcel.shop_id, parcel.pk)
    helpers.warm(*key)
    stack.raw_connection().cursor().execute("UPDATE app_parcel SET weight = 5")
    drain()
    assert helpers.read(*key)[0]["weight"] == 5
