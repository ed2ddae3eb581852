"""The last release has a ledger of another format. Both use one Redis and one database."""

import pytest

from django_cachecontract.operations.erasing import erase
from tests.faults.tools import new_ticket, outwait, read, warm_on_redis, write
from tests.harness import wait_until

pytestmark = pytest.mark.stacks("postgres-redis")


def released_read(shop_id, pk):
    """The text, and whether it came from the cache."""
    import logging.handlers

    from django_cachecontract import tenant
    from tests.app.models.faults import Ticket
    from tests.harness import loads

    logger = logging.getLogger("django_cachecontract")
    logger.addHandler(handler := logging.handlers.BufferingHandler(100))
    with loads() as seen, tenant(shop_id):
        text = Ticket.cached.brief.get(pk).text
    logger.removeHandler(handler)
    assert not any("WRONGTYPE" in record.getMessage() for record in handler.buffer)
    return text, not seen


def released_write(pk, text):
    from tests.app.models.faults import Ticket

    Ticket.objects.filter(pk=pk).update(text=text)


def released_erase(shop_id):
    from django_cachecontract.operations.erasing import erase

    erase(shop_id)


def test_each_invalidates_and_erases_for_the_other(stack):
    ticket, bystander, client = new_ticket(), new_ticket(), stack.redis.client()
    old = stack.released_process()

    def warm_both(text):
        warm_on_redis(ticket, "brief"), warm_on_redis(bystander, "brief")
        wait_until(lambda: old.call(released_read, ticket.shop_id, ticket.pk) == (text, True))

    warm_both("old")
    assert len(client.keys("cc:*:ledger")) == 2
    old.call(released_write, ticket.pk, "by the release")
    outwait("brief")
    assert read(ticket, "brief") == "by the release"

    warm_both("by the release")
    write(ticket, "by this one")
    outwait("brief")
    assert old.call(released_read, ticket.shop_id, ticket.pk)[0] == "by this one"

    def copies(text):
        return sum(text.encode() in client.get(key) for key in client.keys("*Ticket.brief*"))

    for text, erasing in [("first", erase), ("second", lambda id: old.call(released_erase, id))]:
        write(ticket, text)
        warm_both(text)
        assert copies(text) == 2
        erasing(ticket.shop_id)
        assert copies(text) == 0
