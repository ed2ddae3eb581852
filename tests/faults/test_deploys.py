"""Releases overlap, clocks differ, and servers fork."""

import os
import time
from functools import partial
from pathlib import Path
from select import select

import pytest
from django.db import connection, transaction

from django_cachecontract import CachedList, clock, register, scope, tenant
from django_cachecontract.freshness import database
from tests.app.models.faults import TERMS, Memo, Ticket
from tests.faults.tools import (
    DELIVERY,
    deploy_memos,
    in_a_fork,
    killed_at,
    new_ticket,
    one_of_each,
    outwait,
    read,
    read_memo,
    unlist_afterwards,
    warm,
    warm_memo,
    warm_on_redis,
    write,
    write_without_delivery,
)
from tests.harness import find_program, loads, wait_until


def deploy_lookup_by_text():
    register(Ticket, CachedList(name="by_text", key=["text"], **TERMS | {"max_stale": 0.2}))


def with_text(ticket, text):
    with tenant(ticket.shop_id), loads() as seen:
        return len(Ticket.cached.by_text.get(text)), not seen


@one_of_each
def test_an_old_release_invalidates_for_contracts_that_it_doesnt_know(stack):
    unlist_afterwards(stack)
    ticket, memo, new = new_ticket(), Memo.objects.create(text="old"), stack.process()
    new.call(deploy_memos), new.call(deploy_lookup_by_text)
    assert new.call(warm_memo, memo) == "old"
    wait_until(lambda: new.call(with_text, ticket, "new") == (0, True))

    Memo.objects.filter(pk=memo.pk).update(text="new")
    write_without_delivery(ticket, "new")
    outwait("brief")

    assert new.call(read_memo, memo) == "new"
    assert new.call(with_text, ticket, "new")[0] == 1


def write_when_told(memo, signals, isolation):
    with transaction.atomic():
        if isolation:
            connection.cursor().execute(f"SET TRANSACTION ISOLATION LEVEL {isolation}")
        Memo.objects.filter(pk=memo.pk).update(text="new")
        (signals / "written").touch()
        wait_until((signals / "commit").exists)


@pytest.mark.stacks("postgres-embedded", "postgres-redis")
@pytest.mark.parametrize("isolation", [None, "REPEATABLE READ"])
def test_a_transaction_that_was_open_at_the_listing_doesnt_slip_through(stack, tmp_path, isolation):
    unlist_afterwards(stack)
    memo, old, new = Memo.objects.create(text="old"), stack.process(), stack.process()
    old.start(killed_at, DELIVERY, write_when_told, memo, tmp_path, isolation)
    wait_until((tmp_path / "written").exists)
    new.call(deploy_memos)
    assert new.call(warm_memo, memo) == "old"

    (tmp_path / "commit").touch()
    old.result()
    outwait("brief")

    assert new.call(read_memo, memo) == "new"


def lack_the_text_field():
    """The release before the field was added."""
    Memo._meta.local_fields.remove(Memo._meta.get_field("text"))
    Memo._meta._expire_cache()
    del Memo.text


def fields_of(pk):
    with loads() as seen:
        return sorted(vars(Memo.cached.by_id.get(pk)).keys() & {"id", "text"}), not seen


@pytest.mark.stacks("postgres-redis")
def test_releases_with_other_fields_or_versions_keep_apart_and_invalidate_each_other(stack):
    unlist_afterwards(stack)
    memo = Memo.objects.create(text="old")
    older, current, newer = (stack.process() for _ in range(3))
    older.call(lack_the_text_field)
    older.call(deploy_memos), current.call(deploy_memos), newer.call(deploy_memos, version=2)

    wait_until(lambda: older.call(fields_of, memo.pk) == (["id"], True))
    assert current.call(warm_memo, memo) == newer.call(warm_memo, memo) == "old"
    client = stack.redis.client()
    assert 1 < len(client.keys("*Memo.by_id*")) <= 3

    older.call(delete_memos)
    outwait("brief")
    assert current.call(read_memo, memo) is newer.call(read_memo, memo) is None


def delete_memos():
    Memo.objects.all().delete()


def sleep_by_select():
    """Some versions of libfaketime break the system call behind time.sleep()."""
    time.sleep = clock.sleep = partial(select, [], [], [])


def skewed_by(minutes):
    find_program("faketime")
    [library] = Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1")
    return {"LD_PRELOAD": str(library), "FAKETIME": f"{minutes:+}m", "DONT_FAKE_MONOTONIC": "1"}


@pytest.mark.stacks("postgres-embedded", "postgres-redis")
def test_hosts_clocks_differ_by_minutes(stack):
    ticket = new_ticket()
    hosts = fast, slow = stack.process(env=skewed_by(+30)), stack.process(env=skewed_by(-30))
    for host in hosts:
        host.call(sleep_by_select)
    assert fast.call(time.time) - 1700 > time.time() > slow.call(time.time) + 1700

    for writer, reader in (hosts, reversed(hosts)):
        for host in (reader, writer):
            host.call(warm_on_redis if stack.redis else warm, ticket)
        writer.call(write_without_delivery, ticket, str(writer.pid))
        outwait()
        assert reader.call(read, ticket) == str(writer.pid)
        assert reader.call(warm, ticket) == str(writer.pid)


@pytest.mark.stacks("postgres-redis")
def test_redis_comes_back_on_a_host_whose_clock_is_behind(stack):
    """Its old watermark then lies in the future."""
    ticket, client, idle = new_ticket(), stack.redis.client(), stack.process()
    idle.call(warm_on_redis, ticket, "brief")
    [state] = client.keys("cc:*:state")
    client.hincrby(state, "watermark", 600 * 10**6)

    write_without_delivery(ticket, "new")
    outwait("brief")

    assert idle.call(read, ticket, "brief") == "new"
    idle.call(warm_on_redis, ticket, "brief")


def warm_and_fork(ticket):
    def child():
        warm(ticket)
        write(ticket, str(os.getpid()))
        assert read(ticket) == str(os.getpid())

    warm(ticket)
    follower = database.databases["default"].follower
    # As if other threads were in the middle of something. The scope is carried over too.
    with scope():
        read(ticket)
        with follower._state, follower._following:
            assert [in_a_fork(child) for _ in range(2)] == [0, 0]
    outwait()
    assert warm(ticket) == Ticket.objects.get(pk=ticket.pk).text != "old"


@pytest.mark.stacks("sqlite-embedded", "postgres-redis")
def test_a_server_forks_after_warming(stack):
    stack.process().call(warm_and_fork, new_ticket())
