"""What the models don't say and the database does: views, collations and row-level security."""

import pytest
from django.db import connection, models

from django_cachecontract import SHARED, CachedList, clock, register, tenant
from django_cachecontract.testing import capture_reads
from tests.app.models.faults import Memo, Ticket
from tests.faults.tools import new_ticket, unlist_afterwards
from tests.harness import loads, wait_until
from tests.harness.crowds import advance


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
    readers = [MemoView.cached.bare, MemoView.cached.misled, MemoView.cached.told]

    def counts(reader):
        return [len(reader.get(text)) for text in "abc"]

    def warm():
        def is_warm():
            with loads() as seen:
                counts(MemoView.cached.told)
            return not seen

        wait_until(is_warm, "a hit")
        return [counts(reader) for reader in readers]

    warm()
    MemoView.objects.filter(pk=1).update(text="c")
    through = warm()
    Memo.objects.update(text="a")
    with capture_reads(*readers[:2]) as reads:
        behind = [counts(reader) for reader in readers]
    return through, behind, {read.reasons for read in reads}


@pytest.mark.stacks("postgres-embedded")
def test_a_view_is_cached_only_if_depends_names_the_tables_behind_it(stack):
    unlist_afterwards(stack)
    raw = stack.raw_connection()
    raw.execute("CREATE VIEW memo_view AS SELECT 1 AS id, text FROM app_memo")  # Its key repeats.
    stack.callback(raw.execute, "DROP VIEW memo_view")
    Memo.objects.bulk_create([Memo(text="a"), Memo(text="b")])

    through, behind, reasons = stack.process().call(write_through_a_view_and_behind_it)

    assert (through, behind, reasons) == ([[0, 0, 2]] * 3, [[2, 0, 0]] * 3, {("view",)})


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
        assert len(Ticket.cached.coded.get("A")) == len(Ticket.cached.coded.get("A")) == 1
        ticket.delete()
        assert Ticket.cached.coded.get("A") == []


@pytest.mark.stacks("postgres-redis", "postgres-embedded")
def test_row_security_that_is_switched_on_later_stops_the_caching(stack, monkeypatch):
    monkeypatch.setattr(clock, "now", clock.now)
    ticket, raw = new_ticket(), stack.raw_connection()

    def reasons(pk):
        with tenant(ticket.shop_id), capture_reads() as reads:
            Ticket.cached.by_id.get_many([pk])
        return reads[0].reasons

    wait_until(lambda: not reasons(ticket.pk), "a hit")
    raw.execute("ALTER TABLE app_ticket ENABLE ROW LEVEL SECURITY")
    stack.callback(raw.execute, "ALTER TABLE app_ticket DISABLE ROW LEVEL SECURITY")
    stack.callback(connection.close)
    advance(2)
    reasons(-1)  # Any load asks the catalog again.
    assert reasons(ticket.pk) == reasons(-1) == ("row security",)
