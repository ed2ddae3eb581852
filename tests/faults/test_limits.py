"""Where the bound is `ttl` and not `max_stale`. The guarantees page lists each of these."""

from unittest import mock

import pytest
from django.db import connection, transaction

from django_cachecontract.capture import delivery
from django_cachecontract.testing import advance_clock
from tests.app.models.faults import Memo, Ticket
from tests.faults.tools import (
    deploy_memos,
    killed_at,
    new_ticket,
    outwait,
    read,
    read_memo,
    unlist_afterwards,
    warm,
    warm_memo,
)
from tests.harness import wait_until

pytestmark = pytest.mark.stacks("postgres-embedded")
TTL = 3600


def is_stale_until_its_ttl(ticket):
    outwait("brief")
    before = read(ticket, "brief")
    advance_clock(TTL)
    return (before, read(ticket, "brief")) == ("old", "new")


def stall_at_commit(memo, signals):
    check = delivery.before_commit

    def check_and_stall(*args):
        check(*args)
        (signals / "checked").touch()
        wait_until((signals / "commit").exists)

    with mock.patch.object(delivery, "before_commit", check_and_stall), transaction.atomic():
        Memo.objects.filter(pk=memo.pk).update(text="new")


@pytest.mark.parametrize("killed", [False, True], ids=["survives", "killed"])
def test_a_writer_that_stalls_at_its_commit_during_a_first_listing(stack, tmp_path, killed):
    unlist_afterwards(stack)
    memo, old, new = Memo.objects.create(text="old"), stack.process(), stack.process()
    fate = (killed_at, "django_cachecontract.capture.delivery.after_commit") if killed else ()
    old.start(*fate, stall_at_commit, memo, tmp_path)
    wait_until((tmp_path / "checked").exists)
    new.call(deploy_memos)
    new.call(warm_memo, memo)

    (tmp_path / "commit").touch()
    old.result()
    outwait("brief")

    assert new.call(read_memo, memo) == ("old" if killed else "new")
    new.call(advance_clock, TTL)
    assert new.call(read_memo, memo) == "new"


def run_script(ticket):
    connection.cursor().execute("BEGIN; UPDATE app_ticket SET text = 'new'; COMMIT")


@pytest.mark.parametrize("killed", [False, True], ids=["survives", "killed"])
def test_a_script_with_its_own_commit(stack, killed):
    ticket, writer = new_ticket(), stack.process()
    warm(ticket, "brief")

    if killed:
        writer.call(killed_at, "django_cachecontract.outbox.log.append", run_script, ticket)
    else:
        writer.call(run_script, ticket)

    assert is_stale_until_its_ttl(ticket) == killed


def test_a_write_on_the_drivers_own_connection(stack):
    ticket = new_ticket()
    warm(ticket, "brief")

    connection.connection.execute("UPDATE app_ticket SET text = 'new'")

    assert is_stale_until_its_ttl(ticket)


def write_and_commit_on_the_driver(ticket):
    transaction.set_autocommit(False)
    Ticket.objects.update(text="new")
    connection.connection.commit()


def test_a_commit_on_the_drivers_own_connection_is_not_delivered_but_is_bounded(stack):
    ticket = new_ticket()
    warm(ticket, "brief")

    stack.process().call(write_and_commit_on_the_driver, ticket)
    outwait("brief")

    assert read(ticket, "brief") == "new"
