"""A write of any size costs only the tenants that it touched, in bounded memory."""

import pytest
from django.db import transaction

from django_cachecontract import tenant
from django_cachecontract.backends.connection_state import ConnectionState
from django_cachecontract.capture import recording
from django_cachecontract.capture.row_capture import base
from django_cachecontract.models import Outbox
from testproject.shop.models import Shop
from tests.app.models.faults import Ticket
from tests.faults.tools import is_hit, new_ticket, read, warm

pytestmark = pytest.mark.stacks("sqlite-embedded", "postgres-embedded", "mariadb-embedded")


def test_bulk_writes_spare_an_idle_tenant(stack):
    idle, busy, other = new_ticket(), new_ticket(), new_ticket()
    theirs = Ticket.objects.filter(shop=busy.shop_id)
    size = 2 * base.MAX_ROWS + 1

    def lanes():
        with tenant(busy.shop_id):
            return [len(Ticket.cached.in_lane.get(lane)) for lane in range(3)]

    def bulk_update():
        rows = list(theirs[: base.MAX_ROWS + 1])
        for row in rows:
            row.lane = 2
        Ticket.objects.bulk_update(rows, ["lane"])

    for write in [
        lambda: Ticket.objects.bulk_create(Ticket(shop_id=busy.shop_id) for _ in range(size)),
        lambda: theirs.update(lane=1),
        bulk_update,
        lambda: theirs.filter(lane=1).update(shop=other.shop_id),
        lambda: Shop.objects.get(pk=busy.shop_id).delete(),
    ]:
        warm(idle, "patient")
        before = lanes()
        write()
        assert before != lanes() == [theirs.filter(lane=lane).count() for lane in range(3)]
        assert is_hit(idle, "patient")


def test_a_long_transaction_reports_each_tenant_once(stack, monkeypatch):
    monkeypatch.setattr(recording, "MAX_ROWS_PER_TRANSACTION", 3)
    idle, *busy = new_ticket(), new_ticket(), new_ticket()
    for ticket in [idle, *busy]:
        warm(ticket, "patient")
    rows = Outbox.objects.count()
    with transaction.atomic():
        for number in range(30):
            Ticket.objects.filter(pk=busy[0].pk).update(text=str(number))
        with pytest.raises(ZeroDivisionError), transaction.atomic():
            Ticket.objects.filter(pk=busy[1].pk).update(text="undone")
            raise ZeroDivisionError
        Ticket.objects.filter(pk=busy[1].pk).update(text="last")
        assert len(ConnectionState.of(transaction.get_connection()).pending) == 6
    assert Outbox.objects.count() - rows == 6
    assert [read(ticket, "patient") for ticket in busy] == ["29", "last"]
    assert is_hit(idle, "patient")


def test_a_write_to_more_tenants_than_can_be_listed_reaches_them_all(stack, monkeypatch):
    monkeypatch.setattr(base, "MAX_ROWS", 1)
    monkeypatch.setattr(base, "MAX_TENANTS", 2)
    tickets = [new_ticket() for _ in range(4)]
    for ticket in tickets:
        warm(ticket, "patient")
    Ticket.objects.update(text="new")
    assert {read(ticket, "patient") for ticket in tickets} == {"new"}
