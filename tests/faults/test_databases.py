"""Replicas, several databases, PgBouncer, SQLite's locks and MariaDB's collation."""

import signal

import pytest
from django.core.management import call_command
from django.db import connection, connections, transaction
from django.db.models import F

from django_cachecontract import scope, tenant
from django_cachecontract.models import Outbox
from testproject.shop.models import Shop
from tests.app.models.faults import Queue, Ticket
from tests.faults.tools import (
    DELIVERY,
    drain,
    is_hit,
    killed_at,
    new_ticket,
    outwait,
    own_server,
    read,
    warm,
    warm_on_redis,
    write,
    write_and_deliver,
    write_without_delivery,
)
from tests.harness import MariaDB, PostgreSQL, wait_until


class Router:
    def __init__(self, reads, writes):
        self.reads, self.writes = reads, writes

    def db_for_read(self, model, **hints):
        return self.reads

    def db_for_write(self, model, **hints):
        return self.writes


class Standby(PostgreSQL):
    ready_line = "ready to accept read-only"

    def __init__(self, primary):
        super().__init__()
        self.primary = primary

    def prepare(self):
        options = ["--pgdata=data", "--write-recovery-conf", "--checkpoint=fast", "--no-sync"]
        self._run(self.programs / "pg_basebackup", f"--dbname={self.primary.url()}", *options)


def queues(ticket):
    with tenant(ticket.shop_id):
        return Ticket.cached.queues.get()


@pytest.mark.stacks("postgres-redis")
def test_a_lagging_replica_never_fills_the_cache(stack, settings):
    primary = own_server(stack, PostgreSQL())
    ticket, queue = new_ticket(), Queue.objects.create(name="old")
    standby = stack.enter_context(Standby(primary))
    stack.connect("replica", database="default", PORT=standby.port)
    settings.DATABASE_ROUTERS = [router := Router(reads="replica", writes="default")]
    control = stack.enter_context(standby.connect())
    control.execute("SELECT pg_wal_replay_pause()")
    paused = "SELECT pg_get_wal_replay_pause_state() = 'paused'"
    wait_until(lambda: control.execute(paused).fetchone()[0])

    write(ticket, "new")
    Queue.objects.filter(pk=queue.pk).update(name="new")
    assert Ticket.objects.get().text == "old"
    assert warm(ticket) == "new"
    assert queues(ticket) == ["new"]  # A loader's own queries go to the primary too.
    router.writes = "replica"  # As in a process that was given only the replica.
    assert read(ticket, "patient") == "old"
    assert not is_hit(ticket, "patient")
    assert drain("replica") == 0
    router.writes = "default"

    control.execute("SELECT pg_wal_replay_resume()")
    wait_until(lambda: Queue.objects.get().name == "new")
    assert (read(ticket, "patient"), queues(ticket)) == ("new", ["new"])


@pytest.mark.stacks("mariadb-embedded")
def test_a_reader_that_sets_only_innodb_read_only_is_never_cached(stack):
    """As Aurora's readers do."""
    server = stack.enter_context(MariaDB())
    with server.connect() as control:
        control.query(f"CREATE DATABASE {connection.settings_dict['NAME']}")
    stack.connect("default", PORT=server.port)
    for run_syncdb in (False, True):  # The test app's tables point to those that have migrations.
        call_command("migrate", run_syncdb=run_syncdb, verbosity=0)
    ticket = new_ticket()
    warm(ticket, "patient")
    connection.close()
    server.stop_signal = signal.SIGTERM  # A read-only InnoDB can't recover from a crash.
    server.stop()
    server.arguments = ["--innodb-read-only"]
    server.start()
    stack.forget()

    with connection.cursor() as cursor:
        cursor.execute("SELECT @@read_only, @@innodb_read_only")
        assert cursor.fetchone() == (0, 1)
    assert read(ticket, "patient") == "old"
    assert not is_hit(ticket, "patient")
    assert drain() == 0


@pytest.mark.stacks("sqlite-embedded", "postgres-redis")
def test_the_same_key_in_two_databases_is_two_entries_with_two_outboxes(stack, settings):
    stack.connect("other")
    ticket = new_ticket("default")
    Shop.objects.using("other").create(pk=ticket.shop_id)
    settings.DATABASE_ROUTERS = [router := Router("other", "other")]
    new_ticket("other", pk=ticket.pk, shop_id=ticket.shop_id)

    def read_from(alias, reader=read):
        router.reads = router.writes = alias
        return reader(ticket, "brief")

    with scope():
        for alias in ["default", "other"] * 2:
            assert read_from(alias, warm) == alias
    rows = Outbox.objects.using("default").count()

    write_without_delivery(ticket, "changed")
    stack.forget()
    outwait("brief")

    assert (read_from("default"), read_from("other")) == ("default", "changed")
    assert Outbox.objects.using("default").count() == rows


@pytest.mark.stacks("postgres-pgbouncer")
def test_through_pgbouncer_and_past_it_is_one_database(stack, postgres):
    direct = connections.settings["default"] | {"PORT": postgres.port}
    ticket, other = new_ticket(), stack.process(settings={"DATABASES": {"default": direct}})
    other.call(warm_on_redis, ticket, "patient")
    warm_on_redis(ticket, "patient")

    for text in ("one", "two", "three"):
        with transaction.atomic():
            write(ticket, text)
            assert read(ticket, "patient") == text
            assert other.call(read, ticket, "patient") != text
        write_and_deliver(ticket, text)
        assert other.call(warm, ticket, "patient") == text

    warm(ticket)
    other.call(killed_at, DELIVERY, write, ticket, "killed")
    outwait()
    assert read(ticket) == "killed"
    assert len(stack.redis.client().keys("cc:*:ledger")) == 1


def count_up(ticket, times):
    for turn in range(times):
        if turn % 3 == 0:
            Ticket.objects.filter(pk=ticket.pk).update(lane=F("lane") + 1)
        elif turn % 3 == 1:
            with transaction.atomic():
                Ticket.objects.filter(pk=ticket.pk).update(lane=F("lane") + 1)
        else:
            new_ticket(shop_id=ticket.shop_id).delete()
        assert lane_of(ticket) >= turn - turn // 3  # At least this process's own increments.


def lane_of(ticket):
    with tenant(ticket.shop_id):
        return Ticket.cached.brief.get(ticket.pk).lane


@pytest.mark.stacks("sqlite-embedded", "sqlite-redis")
@pytest.mark.parametrize("journal", ["DELETE", "WAL"])
def test_several_processes_write_to_sqlite(stack, journal):
    connection.cursor().execute(f"PRAGMA journal_mode = {journal}")
    ticket = new_ticket()
    writers = [stack.process(settings={"CACHECONTRACT": {"OUTBOX_RETENTION": 0.1}}) for _ in "abc"]
    assert lane_of(ticket) == 0

    for writer in writers:
        writer.start(count_up, ticket, 45)
    for writer in writers:
        writer.result()
    outwait("brief")

    assert {lane_of(ticket), *(writer.call(lane_of, ticket) for writer in writers)} == {90}


@pytest.mark.stacks("sqlite-embedded", "sqlite-redis")
def test_reads_inside_an_iterator_loop_dont_keep_its_snapshot(stack):
    """In WAL mode, an unfinished query holds the connection in the past, even in autocommit."""
    connection.cursor().execute("PRAGMA journal_mode = WAL")
    ticket, other = new_ticket(), stack.process()
    for _ in range(3):
        new_ticket()
    warm(ticket, "brief")
    other.call(warm, ticket, "patient")

    rows = Ticket.objects.iterator(chunk_size=1)
    next(rows)
    other.call(write_and_deliver, ticket, "new")
    assert read(ticket, "patient") == Ticket.objects.get(pk=ticket.pk).text == "old"
    assert other.call(read, ticket, "patient") == "new"
    list(rows)

    assert warm(ticket, "patient") == warm(ticket, "brief") == "new"


@pytest.mark.stacks("mariadb-redis", "mariadb-embedded")
def test_spellings_that_mariadb_finds_equal_are_invalidated_together(stack):
    ticket = new_ticket(code="cafe")

    def texts():
        with tenant(ticket.shop_id):
            found = Ticket.cached.coded.get_many(["cafe", "CAFE", "café", "cafe "])
        return [[each.text for each in tickets] for tickets in found.values()]

    assert texts() == texts() == [["old"]] * 4
    write(ticket, "new")
    assert texts() == [["new"]] * 4
    new_ticket("added", shop_id=ticket.shop_id, code="CaFÉ")
    assert texts() == [["new", "added"]] * 4
    Ticket.objects.filter(pk=ticket.pk).update(code="tea")
    assert texts() == [["added"]] * 4
