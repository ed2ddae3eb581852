"""Redis loses, garbles and withholds things."""

from itertools import combinations
from unittest import mock

import pytest
from django.conf import settings
from django.db import connection, transaction

from django_cachecontract import scope, tallies
from django_cachecontract.backends.memory import memory
from django_cachecontract.backends.redis.ledger import Ledger
from tests.app.models.faults import Ticket
from tests.faults.tools import (
    DELIVERY,
    is_hit,
    new_ticket,
    outwait,
    read,
    warm,
    warm_on_redis,
    write,
    write_and_deliver,
    write_without_delivery,
)
from tests.harness import wait_until

pytestmark = pytest.mark.stacks("postgres-redis")


def slot_key(client, name):
    [state] = client.keys("cc:*:state")
    return state.removesuffix(b"state") + name.encode()


def forget_entries():
    """As if they had been pushed out, so that the next read asks Redis."""
    memory().clear()


def test_any_subset_of_keys_is_evicted(stack):
    """Each round has a ticket whose write was delivered, and one whose write wasn't."""
    writer, cold, client = stack.process(), stack.process(), stack.redis.client()
    kinds = ["ledger", "log", "state", "outbox-ids"]
    for evicted in [each for size in (1, 2, 3, 4) for each in combinations(kinds, size)]:
        tickets = delivered, undelivered = new_ticket(), new_ticket()
        for ticket in tickets:
            warm_on_redis(ticket, "brief")
            cold.call(warm_on_redis, ticket, "brief")
        cold.call(forget_entries)
        writer.call(write, delivered, "new")
        writer.call(write_without_delivery, undelivered, "new")

        client.delete(*(slot_key(client, kind) for kind in evicted))
        outwait("brief")

        for ticket in tickets:
            assert cold.call(read, ticket, "brief") == read(ticket, "brief") == "new", evicted


def test_a_real_eviction_policy_under_memory_pressure(stack):
    client, other = stack.redis.client(), stack.process()
    shop = new_ticket().shop_id
    tickets = [new_ticket(shop_id=shop) for _ in range(10)]
    client.config_set("maxmemory-policy", "allkeys-random")
    client.config_set("maxmemory", client.info()["used_memory"] + 500_000)

    for text in map(str, range(4)):
        for ticket in tickets:
            other.call(write, ticket, text)
            client.set(f"filler {text} {ticket.pk}", bytes(60_000))
        outwait("brief")
        assert {read(ticket, "brief") for ticket in tickets} == {text}

    assert client.info()["evicted_keys"]


GARBAGE = {
    "text": lambda client, key: client.set(key, b"\xff" * 40),
    "list": lambda client, key: (client.delete(key), client.rpush(key, "x")),
    "a short head": lambda client, key: (
        client.type(key) == b"hash" and client.hset(key, "head", "x")
    ),
    "a head from nowhere": lambda client, key: (
        client.type(key) == b"hash" and client.hset(key, "head", b"\xff" * 12)
    ),
    "words in the index": lambda client, key: (
        key.endswith(b"ledger")
        and client.hset(key, mapping=dict.fromkeys(client.hkeys(key), "nan"))
    ),
    "a longer log": lambda client, key: key.endswith(b":log") and client.append(key, "x" * 21),
    "huge numbers": lambda client, key: (
        client.type(key) == b"hash" and client.hset(key, mapping=dict.fromkeys(FIELDS, "9" * 30)),
        client.type(key) == b"set" and client.sadd(key, "9" * 20),
    ),
    "huge outbox id": lambda client, key: (
        client.type(key) == b"set" and client.sadd(key, "9" * 20, "--1")
    ),
    "words": lambda client, key: (
        client.type(key) == b"hash" and client.hset(key, mapping=dict.fromkeys(FIELDS, "nan"))
    ),
}
FIELDS = ["cursor", "watermark", "newest"]


@pytest.mark.stacks("sqlite-redis")
@pytest.mark.parametrize("garbage", GARBAGE)
def test_garbage_under_our_keys(stack, garbage):
    ticket, client = new_ticket(), stack.redis.client()
    warm_on_redis(ticket, "brief")
    write_and_deliver(new_ticket(), "leaves an outbox id")
    write_without_delivery(ticket, "new")

    for key in client.keys():  # noqa: SIM118
        GARBAGE[garbage](client, key)
    outwait("brief")

    assert read(ticket, "brief") == "new"
    write(ticket, "newer")
    assert read(ticket, "brief") == "newer"
    warm_on_redis(ticket, "brief")


def test_one_tenants_entry_copied_over_anothers_is_refused(stack):
    one, other, client = new_ticket("one"), new_ticket("other"), stack.redis.client()
    keys = wait_until(
        lambda: (
            (forget_entries(), read(one), read(other))
            and len(found := client.keys("*Ticket.by_id*")) == 2
            and found
        )
    )
    client.mset(dict(zip(keys, reversed(client.mget(keys)), strict=True)))
    for key in keys:
        client.expire(key, 3600)
    forget_entries()

    assert (read(one), read(other)) == ("one", "other")


def test_redis_restarts_from_a_snapshot_that_lacks_a_delivery(stack):
    ticket, bystander, idle = new_ticket(), new_ticket(), stack.process()
    warm_on_redis(ticket), warm_on_redis(bystander)
    idle.call(warm_on_redis, ticket)
    stack.redis.save()

    with scope():
        write_and_deliver(ticket, "new")
        stack.redis.restart("snapshot")
        assert read(ticket) == "new"
    assert is_hit(bystander)
    stack.redis.restart("snapshot")  # Again, since this process has just put it right.
    outwait()

    assert idle.call(read, ticket) == "new"


def test_redis_misses_writes_and_returns_with_its_data(stack):
    ticket, bystander, idle = new_ticket(), new_ticket(), stack.process()
    warm_on_redis(ticket), warm_on_redis(bystander)
    idle.call(warm_on_redis, ticket)
    stack.redis.save()
    stack.redis.kill()

    assert not write(ticket, "new")
    assert read(ticket) == "new"
    assert is_hit(bystander)
    stack.redis.start()
    outwait()

    assert idle.call(read, ticket) == "new"
    warm_on_redis(bystander)
    forget_entries()
    assert read(ticket) == "new"


def test_a_hung_redis_costs_one_timeout_and_not_one_for_each_read(stack):
    assert "OPTIONS" not in settings.CACHES["default"]  # No timeouts but our own.
    ticket, bystander = new_ticket(), new_ticket()
    warm_on_redis(ticket), warm_on_redis(bystander)
    events = tallies.project.events
    events.clear()
    stack.redis.pause()

    assert not write(ticket, "new")
    assert events["redis_error"] == 1
    assert {read(ticket) for _ in range(25)} == {"new"}
    assert all(is_hit(bystander) for _ in range(25))
    assert events["redis_error"] < 10  # A probe now and then, however slow this machine is.

    stack.redis.resume()
    warm_on_redis(ticket)
    assert warm(ticket) == Ticket.objects.get(pk=ticket.pk).text == "new"


def test_a_process_that_stalls_while_joining_doesnt_overrate_redis(stack):
    """The outbox, read after the stall, vouches for its memory but not for entries in Redis."""
    ticket, writer = new_ticket(), stack.process()
    writer.call(warm_on_redis, ticket, "brief")
    stack.forget()
    finish = Ledger.finish_drain

    def finish_and_stall(*args):
        patch.stop()
        finished = finish(*args)
        writer.call(write_without_delivery, ticket, "new")
        outwait("brief")
        return finished

    patch = mock.patch.object(Ledger, "finish_drain", finish_and_stall)
    patch.start()
    stack.callback(patch.stop)
    wait_until(lambda: read(ticket, "brief") and Ledger.finish_drain is finish)

    assert read(ticket, "brief") == "new"


def test_a_drain_inside_a_transaction_doesnt_take_its_rows_for_committed(stack):
    ticket, bystander, other = new_ticket(), new_ticket(), stack.process()
    warm_on_redis(bystander, "brief")
    other.call(warm_on_redis, ticket)

    with mock.patch(DELIVERY), transaction.atomic():
        write(ticket, "new")
        # After a script like this, nobody can say which of the outbox rows still exist.
        connection.cursor().execute("SAVEPOINT a; DELETE FROM app_memo; ROLLBACK TO a")
        outwait("brief")
        read(bystander, "brief")
        assert other.call(warm, ticket) == "old"
    outwait()

    assert other.call(read, ticket) == "new"
