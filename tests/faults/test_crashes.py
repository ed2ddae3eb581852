"""Writers and drainers die or race, with real signals and no Celery."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import permutations
from unittest import mock

import pytest
from django.db import connection, transaction

from django_cachecontract import scope, tallies, tenant
from django_cachecontract.backends.redis.ledger import Ledger
from django_cachecontract.models import Outbox
from django_cachecontract.outbox import log
from tests.app.models.faults import Ticket
from tests.faults.tools import (
    DELIVERY,
    drain,
    in_a_fork,
    is_hit,
    killed_at,
    new_ticket,
    on_redis,
    one_of_each,
    outwait,
    read,
    warm,
    write,
    write_without_delivery,
)
from tests.harness import die, wait_until

with_redis = pytest.mark.stacks("sqlite-redis", "postgres-redis", "mariadb-redis")


def save(ticket, text):
    ticket.text = text
    ticket.save()


@pytest.mark.parametrize("exists", [True, False], ids=["update", "create"])
@one_of_each
def test_a_write_lands_while_a_load_is_in_flight(stack, exists):
    ticket, other = new_ticket(), stack.process()
    warm(new_ticket())
    if not exists:
        Ticket.objects.filter(pk=ticket.pk).delete()

    def interfere(execute, sql, *args):
        result = execute(sql, *args)
        if "app_ticket" in sql:
            rows = args[-1]["cursor"].fetchall()
            args[-1]["cursor"].fetchall = lambda: rows
            other.call(save, ticket, "new")
            other.call(wait_until_drained)
        return result

    with connection.execute_wrapper(interfere):
        assert read(ticket, "patient") == ("old" if exists else None)

    assert other.call(read, ticket, "patient") == "new"
    assert read(ticket, "patient") == "new"


def wait_until_drained():
    """For a delivery that has timed out on a busy machine."""
    if tallies.project.events["delivery_failed"]:
        wait_until(drain, interval=0.1)


def test_a_writer_killed_between_commit_and_delivery(stack):
    ticket, bystander, other = new_ticket(), new_ticket(), stack.process()
    assert warm(ticket) == other.call(warm, ticket) == warm(bystander) == "old"

    other.call(killed_at, DELIVERY, save, ticket, "new")
    outwait()

    assert read(ticket) == other.call(read, ticket) == "new"
    assert is_hit(bystander)


def save_and_die_before_commit(ticket):
    with transaction.atomic():
        save(ticket, "uncommitted")
        assert read(ticket) == "uncommitted"
        die()


@one_of_each
def test_a_writer_killed_inside_save_leaves_no_write_without_its_record(stack):
    ticket, other = new_ticket(), stack.process()
    warm(ticket)

    other.call(killed_at, DELIVERY, save_and_die_before_commit, ticket)
    other.call(killed_at, "django_cachecontract.outbox.log.new_outbox_id", save, ticket, "lost")

    assert read(ticket) == Ticket.objects.get().text == "old"


@pytest.mark.stacks("sqlite-embedded", "postgres-redis")
def test_a_scope_that_outlives_its_proof_checks_again(stack):
    ticket, other = new_ticket(), stack.process()
    warm(ticket, "brief")
    with scope():
        assert read(ticket, "brief") == "old"
        other.call(write_without_delivery, ticket, "new")
        outwait("brief")
        assert read(ticket, "brief") == "new"


@pytest.mark.stacks("postgres-redis")
@pytest.mark.parametrize("loss", ["flush", "restore"])
def test_a_killed_writer_and_a_lost_redis_in_every_order(stack, loss):
    """One reader is idle throughout, one reads at some point, and one starts afterwards."""
    writer, idle, busy = stack.process(), stack.process(), stack.process()
    steps = {
        "kill": lambda ticket: writer.call(killed_at, DELIVERY, write, ticket, "new"),
        "lose": lambda _: (
            stack.redis.flush() if loss == "flush" else stack.redis.restart("snapshot")
        ),
        "read": lambda ticket: (outwait("brief"), busy.call(read, ticket, "brief")),
    }
    for order in permutations(steps):
        ticket = new_ticket()
        for reader in (idle, busy):
            wait_until(lambda: reader.call(warm, ticket, "brief") and reader.call(on_redis))  # noqa: B023
        stack.redis.save()

        for name in order:
            steps[name](ticket)
        outwait("brief")

        stack.forget()
        assert idle.call(read, ticket, "brief") == "new", order
        assert busy.call(read, ticket, "brief") == "new", order
        assert read(ticket, "brief") == "new", order


def die_half_way_through_numbering():
    def die_before_the_rows(execute, sql, *rest):
        return die() if "SET batch" in sql else execute(sql, *rest)

    def numbering():
        with connection.execute_wrapper(die_before_the_rows):
            drain()

    assert in_a_fork(numbering) == -signal.SIGKILL


def die_holding_the_lock_in_redis():
    killed_at("django_cachecontract.backends.redis.ledger.Ledger.finish_drain", drain)


@with_redis
def test_a_drainer_killed_mid_batch(stack):
    ticket, other = new_ticket(), stack.process()
    for text, crash in enumerate([die_half_way_through_numbering, die_holding_the_lock_in_redis]):
        warm(ticket, "brief")
        other.call(write_without_delivery, ticket, str(text))
        other.call(crash)
        outwait("brief")

        assert read(ticket, "brief") == str(text)
        assert is_hit(ticket, "brief")
        wait_until(lambda: drain() >= 0 and not Outbox.objects.filter(numbered=None).exists())


@pytest.mark.stacks("postgres-redis")
def test_a_drainer_that_was_overtaken_undoes_nothing(stack):
    ticket, other = new_ticket(), stack.process()
    warm(ticket, "patient")
    write_without_delivery(ticket, "first")
    finish = Ledger.finish_drain

    def overtaken(*args):
        other.call(write_without_delivery, ticket, "second")
        wait_until(lambda: other.call(drain))
        assert other.call(warm, ticket, "patient") == "second"
        patch.stop()
        return finish(*args)

    patch = mock.patch.object(Ledger, "finish_drain", overtaken)
    patch.start()
    stack.callback(patch.stop)
    wait_until(lambda: drain() >= 0 and Ledger.finish_drain is finish)

    assert read(ticket, "patient") == "second"


def drain_repeatedly(times):
    with mock.patch.object(log, "BATCH_ROWS", 3):
        for _ in range(times):
            drain()


@with_redis
def test_two_drainers_at_once_miss_nothing(stack):
    shop = new_ticket().shop_id
    tickets = [new_ticket(shop_id=shop) for _ in range(20)]
    drainers = [stack.process(), stack.process()]
    for drainer in drainers:
        drainer.call(drain)
    for ticket in tickets:
        warm(ticket, "patient")

    for drainer in drainers:
        drainer.start(drain_repeatedly, 30)
    for ticket in tickets:
        write_without_delivery(ticket, "new")
    for drainer in drainers:
        drainer.result()

    wait_until(lambda: drain() >= 0 and {read(each, "patient") for each in tickets} == {"new"})


def test_an_undecodable_outbox_row_neither_blocks_the_rest_nor_is_ignored(stack, caplog):
    hidden, later = new_ticket(), new_ticket()
    raw = stack.raw_connection().cursor()
    payload = "CAST(x'fffe' AS TEXT)" if stack.vendor == "sqlite" else """'{"from": "2031"'"""
    warm(hidden, "brief")

    raw.execute(f"UPDATE app_ticket SET text = 'new' WHERE id = {hidden.pk}")
    raw.execute(f"INSERT INTO cachecontract_outbox (mark, payload) VALUES (7, {payload})")
    outwait("brief")
    assert read(hidden, "brief") == "new"
    assert "Outbox row 7 can't be decoded" in caplog.text

    warm(hidden, "brief"), warm(later, "brief")
    with mock.patch(DELIVERY, lambda *args: None):
        write(later, "new")
    outwait("brief")
    assert read(later, "brief") == "new"
    assert is_hit(hidden, "brief")


def test_many_threads_read_their_own_writes_and_end_up_agreeing(stack):
    shop = new_ticket().shop_id
    tickets = [new_ticket("0", shop_id=shop, lane=1) for _ in range(8)]
    start = threading.Barrier(len(tickets) + 1)

    def lane():
        with tenant(shop):
            return {each.pk: each.text for each in Ticket.cached.in_lane.get(1)}

    def work(ticket):
        start.wait()
        for count in map(str, range(1, 11)):
            with scope():
                write(ticket, count)
                assert read(ticket) == lane()[ticket.pk] == count
                for each in tickets:
                    read(each)

    with ThreadPoolExecutor(len(tickets)) as pool:
        working = [pool.submit(work, ticket) for ticket in tickets]
        start.wait()
        while stack.redis and not all(each.done() for each in working):
            stack.redis.flush()
            outwait("brief")
        for each in working:
            each.result()

    assert {*lane().values(), *map(read, tickets)} == {"10"}
