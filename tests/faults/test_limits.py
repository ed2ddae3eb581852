"""Where the bound is `ttl` and not `max_stale`. The guarantees page lists each of these."""

from unittest import mock

import pytest
from django.db import connection, models, transaction

from django_cachecontract import SHARED, CachedList, register, tenant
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
from tests.harness import loads, wait_until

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


def write_through_a_view_and_behind_it():
    """In a process of its own, since no other test may meet this model."""

    class MemoView(models.Model):
        text = models.CharField(max_length=50)

        class Meta:
            app_label, db_table, managed = "app", "memo_view", False

    terms = {"key": "text", "tenant": SHARED, "owner": "tests", "max_stale": 30}
    wrong = CachedList(name="misled", depends="app.Queue", **terms)
    bare = CachedList(name="bare", **terms)
    register(MemoView, bare, wrong, CachedList(name="told", depends=Memo, **terms))

    def counts(contract):
        return [len(contract.get(text)) for text in "abc"]

    def is_warm():
        with loads() as seen:
            counts(MemoView.cached.misled), counts(MemoView.cached.told)
        return not seen

    wait_until(is_warm, "a hit")
    MemoView.objects.filter(pk=1).update(text="c")
    through = counts(MemoView.cached.misled)
    wait_until(is_warm, "a hit")
    assert counts(MemoView.cached.bare) == through
    Memo.objects.update(text="a")
    assert counts(MemoView.cached.bare) == [2, 0, 0]  # It names no table, so it isn't cached.
    return through, counts(MemoView.cached.misled), counts(MemoView.cached.told)


def test_a_view_hears_of_its_tables_only_through_depends(stack):
    unlist_afterwards(stack)
    raw = stack.raw_connection()
    raw.execute("CREATE VIEW memo_view AS SELECT 1 AS id, text FROM app_memo")  # Its key repeats.
    stack.callback(raw.execute, "DROP VIEW memo_view")
    Memo.objects.bulk_create([Memo(text="a"), Memo(text="b")])

    through, misled, told = stack.process().call(write_through_a_view_and_behind_it)

    assert (through, misled, told) == ([0, 0, 2], [0, 0, 2], [2, 0, 0])


@pytest.mark.stacks("sqlite-embedded")
def test_a_collation_that_django_doesnt_know_about(stack):
    raw = stack.raw_connection()
    [(original,)] = raw.execute("SELECT sql FROM sqlite_master WHERE name = 'app_ticket'")

    def define(sql):
        [(version,)] = raw.execute("PRAGMA schema_version")
        raw.execute("PRAGMA writable_schema = ON")
        raw.execute("UPDATE sqlite_master SET sql = ? WHERE name = 'app_ticket'", [sql])
        raw.execute(f"PRAGMA schema_version = {version + 1}")

    define(original.replace('"code" varchar(20)', '"code" varchar(20) COLLATE NOCASE'))
    stack.callback(define, original)
    ticket = new_ticket(code="a")

    with tenant(ticket.shop_id):
        assert len(Ticket.cached.coded.get("A")) == 1
        ticket.delete()
        assert len(Ticket.cached.coded.get("A")) == 1
        advance_clock(TTL)
        assert Ticket.cached.coded.get("A") == []
