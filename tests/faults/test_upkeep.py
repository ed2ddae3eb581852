"""With no Celery, readers and writers keep the outbox short, and never wait to do so."""

import threading
from unittest import mock

import pytest
from django.db import transaction

from django_cachecontract.freshness import chores
from django_cachecontract.freshness.catalog import Catalog
from django_cachecontract.freshness.database import open_database
from django_cachecontract.models import Outbox, Switch
from django_cachecontract.outbox import log
from tests.faults.tools import (
    drain,
    new_ticket,
    one_of_each,
    outwait,
    read,
    warm,
    write,
    write_without_delivery,
)
from tests.harness import wait_until


@pytest.fixture
def short_retention(stack, settings, monkeypatch):
    settings.CACHECONTRACT = {**settings.CACHECONTRACT, "OUTBOX_RETENTION": 0.05}
    monkeypatch.setattr(chores, "TIDY_SECONDS", 0.05)


def test_a_process_that_only_writes_prunes_the_outbox(stack, short_retention):
    ticket = new_ticket()
    for _ in range(30):
        write(ticket, "early")
    early = Outbox.objects.filter(mark__in=list(Outbox.objects.values_list("mark", flat=True)))

    wait_until(lambda: [write(ticket, "late")] and not early.exists(), interval=0.05)


@one_of_each
def test_a_reader_that_slept_through_the_pruning_starts_afresh(stack, short_retention):
    ticket, idle = new_ticket(), stack.process()
    idle.call(warm, ticket, "brief")
    write_without_delivery(ticket, "new")
    kept, current = open_database("default")
    wait_until(lambda: kept.tidy(current) and not Outbox.objects.exists())
    outwait("brief")

    assert idle.call(read, ticket, "brief") == idle.call(warm, ticket, "brief") == "new"


@pytest.mark.stacks("sqlite-embedded", "postgres-redis")
def test_a_backlog_of_several_pages_is_worked_off_by_a_reader(stack, monkeypatch):
    monkeypatch.setattr(chores, "TIDY_ROWS", 5)
    monkeypatch.setattr(log, "BATCH_ROWS", 5)
    monkeypatch.setattr(log, "PAGE_ROWS", 10)
    shop = new_ticket().shop_id
    tickets = [new_ticket(shop_id=shop) for _ in range(25)]
    for ticket in tickets:
        warm(ticket, "brief")

    for ticket in tickets:
        write_without_delivery(ticket, "new")
    outwait("brief")

    assert {read(ticket, "brief") for ticket in tickets} == {"new"}
    assert {warm(ticket, "brief") for ticket in tickets} == {"new"}


def begin_writing(ticket):
    transaction.set_autocommit(False)
    write(ticket, "uncommitted")


@one_of_each
def test_upkeep_doesnt_wait_for_an_open_transaction(stack, short_retention):
    """If it did, it would end in the database's "lock wait timeout", or not at all."""
    if stack.vendor == "sqlite":
        stack.connect("default", OPTIONS={"transaction_mode": "IMMEDIATE", "timeout": 3600})
    ticket, writer, reader = new_ticket(), stack.process(), stack.process()
    drain()
    write_without_delivery(new_ticket(), "waits for its number")
    writer.call(begin_writing, ticket)

    for _ in ("number", "prune"):
        reader.start(drain)
        reader.result(timeout=30)
        outwait("brief")
    assert reader.call(warm, ticket) == "old"


@pytest.mark.stacks("sqlite-embedded")
def test_a_process_that_stops_reading_remembers_few_of_its_writes(stack, monkeypatch):
    monkeypatch.setattr(log, "PAGE_ROWS", 10)
    ticket = new_ticket()
    warm(ticket)

    for count in range(30):
        write(ticket, str(count))

    assert len(open_database("default")[0].follower._seen) <= 10
    assert read(ticket) == "29"


@pytest.mark.stacks("postgres-embedded")
def test_a_slow_thread_cant_put_back_an_older_catalog(stack):
    known, current = open_database("default")
    read_catalog = Catalog._read

    def refresh():
        known.refresh(open_database("default")[1], 0)

    def overtaken(*args):
        contents = read_catalog(*args)
        with mock.patch.object(Catalog, "_read", read_catalog):
            Switch.objects.create(contract="*", mode="off", revision=1)
            thread = threading.Thread(target=refresh)
            thread.start()
            thread.join()
        return contents

    with mock.patch.object(Catalog, "_read", overtaken):
        known.refresh(current, 0)

    assert known.catalog.switches == {"*": ("off", 100)}


def add_outbox_rows(stack, count):
    values = ", ".join(f"""({n}, '{{"table":"","verb":"X"}}')""" for n in range(1, count + 1))
    cursor = stack.raw_connection().cursor()
    cursor.execute(f"INSERT INTO cachecontract_outbox (mark, payload) VALUES {values}")


@pytest.mark.stacks("mariadb-redis", "mysql-redis", "postgres-embedded")
def test_rows_are_numbered_and_pruned_beside_an_open_write(stack, short_retention):
    ticket, writer = new_ticket(), stack.process()
    writer.call(begin_writing, ticket)
    add_outbox_rows(stack, 2_000)

    wait_until(lambda: [drain()] and not Outbox.objects.exists(), interval=0.05)

    writer.call(transaction.commit)
    wait_until(lambda: [drain()] and not Outbox.objects.filter(numbered=None).exists())


def pages_to_find_the_unnumbered(stack):
    known, current = open_database("default")
    condition = log.unnumbered_sql(current, known.catalog.prefix)
    raw = stack.raw_connection()
    raw.execute("SET enable_seqscan = off")
    explain = "EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) SELECT * FROM cachecontract_outbox WHERE"
    return raw.execute(f"{explain} {condition}").fetchone()[0][0]["Plan"]["Shared Hit Blocks"]


@pytest.mark.stacks("postgres-embedded")
def test_an_open_snapshot_doesnt_make_readers_scan_the_numbered_rows(stack):
    stack.raw_connection().execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
    add_outbox_rows(stack, 4_000)
    drain()
    assert pages_to_find_the_unnumbered(stack) < 20


@pytest.mark.stacks("postgres-embedded")
def test_a_write_that_commits_after_later_ones_were_numbered_is_found(stack):
    ticket, writer = new_ticket(), stack.process()
    warm(ticket)
    writer.call(begin_writing, ticket)
    new_ticket()
    drain()
    writer.call(transaction.commit)
    assert read(ticket) == "uncommitted"


@pytest.mark.stacks("postgres-embedded")
def test_a_horizon_from_another_server_hides_nothing(stack):
    ticket = new_ticket()
    warm(ticket)
    foreign = "horizon = 1e15, horizon_server = '2001-01-01'"
    stack.raw_connection().execute(f"UPDATE cachecontract_log SET {foreign}")
    write_without_delivery(ticket, "new")
    assert read(ticket) == "new"
