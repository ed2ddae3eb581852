"""An exception at any line of the write path harms neither that write's record nor the next."""

from contextlib import ExitStack, suppress
from itertools import count
from unittest import mock

import pytest
from django.db import IntegrityError, connection, transaction

from django_cachecontract import scope, tenant
from django_cachecontract.backends.connection_state import ConnectionState
from django_cachecontract.backends.memory import memory
from django_cachecontract.freshness.database import open_database
from tests.app.models.faults import Ticket
from tests.faults.tools import new_ticket, read, write_and_deliver
from tests.harness.interrupts import SoftTimeLimit, Timeout, at_every_line

WRITE_PATH = ("capture/", "backends/connection_state", "backends/transaction", "compat/conn")


def update(ticket, lane):
    Ticket.objects.filter(pk=ticket.pk).update(lane=lane)


def in_a_transaction(ticket, lane):
    with transaction.atomic():
        update(ticket, lane)


def caught_and_committed(ticket, lane):
    """The application may carry on with its transaction after a timeout."""
    with transaction.atomic():
        try:
            update(ticket, lane)
        except Timeout as error:
            caught = error
        else:
            return
    raise caught


def raw(ticket, lane):
    connection.cursor().execute("update app_ticket set lane = %s where id = %s", [lane, ticket.pk])


def refused(ticket, lane):
    with suppress(IntegrityError):
        Ticket.objects.create(pk=ticket.pk, shop_id=ticket.shop_id)


def rolled_back(ticket, lane):
    with suppress(ZeroDivisionError), transaction.atomic():
        update(ticket, lane)
        raise ZeroDivisionError


def check_every_line(stack, write, error):
    ticket, onlooker, lanes = new_ticket(), stack.raw_connection().cursor(), count(1)

    def committed():
        onlooker.execute("SELECT lane, (SELECT COUNT(*) FROM cachecontract_outbox) FROM app_ticket")
        return onlooker.fetchall()[0]

    def cached():
        with tenant(ticket.shop_id):
            return Ticket.cached.patient.get(ticket.pk).lane

    write(ticket, next(lanes))  # What only a process's first write runs needs no connection.
    for interruption in at_every_line(error, within=WRITE_PATH):
        with scope():
            lane, rows = committed()
            assert cached() == lane
            with interruption:
                write(ticket, next(lanes))
            assert interruption.escaped == bool(interruption.place), interruption

            state = ConnectionState.of(connection)
            assert not (state.is_untracked() or state.is_open or state.pending), interruption
            new_lane, new_rows = committed()
            assert new_lane == lane or new_rows > rows, interruption
            assert cached() == new_lane, interruption

            update(ticket, lane := next(lanes))
            assert committed() == (lane, new_rows + 1), interruption


@pytest.mark.stacks("sqlite-embedded", "postgres-embedded", "mariadb-embedded")
@pytest.mark.parametrize("write", [update, caught_and_committed])
def test_a_timeout_at_every_line(stack, write):
    check_every_line(stack, write, Timeout)


@pytest.mark.stacks("sqlite-embedded")
@pytest.mark.parametrize("write", [raw, refused, rolled_back])
def test_a_timeout_at_every_line_of_rarer_writes(stack, write):
    check_every_line(stack, write, Timeout)


@pytest.mark.stacks("postgres-redis")
def test_a_soft_time_limit_at_every_line_is_never_swallowed(stack):
    check_every_line(stack, in_a_transaction, SoftTimeLimit)


@pytest.mark.stacks("mariadb-embedded")
def test_a_timeout_that_leaves_a_reply_unread_doesnt_give_it_to_the_next_write(stack):
    ticket = new_ticket()
    update(ticket, 1)
    driver = connection.connection
    send = driver._execute_command

    def send_and_time_out(command, sql):
        send(command, sql)
        if "START TRANSACTION" in str(sql):
            raise Timeout

    with mock.patch.object(driver, "_execute_command", send_and_time_out), pytest.raises(Timeout):
        update(ticket, 2)
    assert Ticket.objects.filter(pk=ticket.pk).update(lane=3) == 1
    assert Ticket.objects.get().lane == 3


@pytest.mark.stacks("sqlite-embedded")
def test_a_lock_that_an_interruption_left_held_doesnt_hang_its_own_thread(stack):
    """Python 3.14 can run a signal handler after `with` takes a lock and before it protects it."""
    ticket = new_ticket()
    database, _ = open_database("default")
    with ExitStack() as left_held:
        for lock in (database.follower._state, database.catalog._lock, memory()._lock):
            for _ in range(2):  # The second shows at once what would otherwise hang.
                assert lock.acquire(blocking=False)
                left_held.callback(lock.release)
        write_and_deliver(ticket, "new")
        assert read(ticket) == "new"
