"""At least once, and never a silent gap."""

import sqlite3
import time
from contextlib import closing
from io import StringIO

import pytest
from django.core.checks import run_checks
from django.core.management import CommandError, call_command
from django.db import transaction

from django_cachecontract import context
from django_cachecontract.events import controls, publishing, registry, subscriber
from django_cachecontract.exceptions import InvalidContract
from django_cachecontract.freshness import consumer
from django_cachecontract.freshness.database import open_database
from django_cachecontract.models import Log, Outbox
from django_cachecontract.models.consumers import Subscription
from django_cachecontract.outbox import log
from django_cachecontract.planning.changes import Change
from django_cachecontract.planning.dependency_keys import EVERYTHING
from django_cachecontract.tasks import publish_events
from tests.app.models.counted import Genre, Record
from tests.harness import ProcessDied, die

pytestmark = pytest.mark.stacks("sqlite-embedded")
ANY_ROW = {(None, ...)}


@pytest.fixture
def skip_ahead(monkeypatch):
    skipped = []
    for module in (publishing, consumer):
        monkeypatch.setattr(module, "time", lambda: time.time() + sum(skipped))
    return skipped.append


def write():
    return {(None, Genre.objects.create().pk)}


def publish(*arguments):
    call_command("cachecontract", "publish", *arguments, stdout=(out := StringIO()))
    return out.getvalue()


def test_a_failing_subscriber_backs_off_alone_and_gets_the_same_events(listen, skip_ahead):
    failing, other = listen(Genre), listen(Genre, name="other")
    failing.error, expected = ValueError("<no>\0\ud800"), write()
    assert publish_events() == 1
    [first], waits = failing.calls[-1], []
    for _ in range(7):
        assert not failing.events()
        skip_ahead(61)
        assert failing.events() == [first]
        waits.append(Subscription.objects.get(pk="search").retry_at - consumer.time())
    assert waits[0] <= 2 < waits[3] < waits[6] <= 60
    status = {each.name: each for each in controls.status()}
    assert (status["search"].failures, status["search"].last_error) == (8, "ValueError: <no>?")
    assert (status["search"].backlog, status["other"].backlog, len(other.calls)) == (1, 0, 2)
    with pytest.raises(CommandError, match=r"search: ValueError.*\n.*--resume"):
        publish()

    failing.error = None
    publish("search", "--resume")
    assert failing.heard() == expected
    assert not any(each.failures or each.lag for each in controls.status())


def test_batches_and_a_turn_that_ends_between_them(listen, monkeypatch):
    monkeypatch.setattr(publishing, "BATCH_EVENTS", 4)
    listener = listen(Genre)
    expected = set().union(*(write() for _ in range(10)))
    listener.calls.clear()
    assert [publishing.publish(time_limit=0) for _ in range(4)] == [4, 4, 2, 0]
    assert {(None, *event.pks) for call in listener.calls for event in call} == expected
    assert Subscription.objects.get().seen == []


def test_pause_resume_and_resend(listen):
    listener = listen(Genre)
    publish("SEARCH", "--pause")
    expected = write()
    assert not listener.heard()
    assert "search is paused" in publish()
    assert [(each.paused, each.backlog) for each in controls.status()] == [(True, 1)]
    publish("search", "--resume")
    assert listener.heard() == expected
    publish("search", "--resend")
    assert (listener.heard(), listener.heard()) == (ANY_ROW, set())
    for wrong in (["serch"], ["--pause"]):
        with pytest.raises(CommandError, match=r"Did you mean 'search'|Name the subscriber"):
            publish(*wrong)


def test_a_control_that_is_used_during_a_run_holds(listen):
    def meddle(events):
        controls.resend("meddler")
        controls.pause("meddler")

    subscriber(name="meddler", models=Genre, owner="tests")(meddle)
    assert [publishing.publish(), publishing.publish()] == [1, 0]
    controls.resume("meddler")
    assert publishing.publish() == 1


@pytest.mark.parametrize("cause", ["pruned", "restored", "replaced", "purged", "more models"])
def test_a_gap_is_any_row_until_that_is_delivered(listen, stack, cause):
    listener = listen(Genre)
    database, state = open_database("default")
    write()
    if cause == "pruned":
        database.tidy(state)
        Outbox.objects.all().delete()
        Log.objects.update(pruned_through=Log.objects.get().last_batch)
    elif cause == "replaced":
        Subscription.objects.update(identity="another")
    elif cause == "more models":
        subscriber(name="search", models=[Genre, Record], owner="tests")(listener)
    else:
        trace = (
            Change("", "RESTORED") if cause == "restored" else Change.of_keys("PURGE", EVERYTHING)
        )
        log.append(state, "", trace)
    listener.error = ValueError()
    assert listener.heard() >= ANY_ROW
    listener.error = None
    controls.resume("search")
    assert listener.heard() >= ANY_ROW
    assert write() == listener.heard()


def test_a_restore_that_takes_the_cursor_back_is_noticed(listen, stack):
    listener, live = listen(Genre), stack.raw_connection()
    with closing(sqlite3.connect(":memory:")) as backup:
        live.backup(backup)
        assert write() == listener.heard()
        backup.backup(live)
    assert listener.heard() == ANY_ROW


def publish_and_die():
    registry._declared.clear()
    subscriber(name="search", models=[Genre], owner="tests")(die)
    publishing.publish()


@pytest.mark.stacks("postgres-redis")
def test_a_killed_run_is_done_again(listen, stack, skip_ahead):
    listener = listen(Genre)
    expected = write()
    with pytest.raises(ProcessDied):
        stack.process().call(publish_and_die)
    assert not listener.heard()  # For all that anyone knows, that run is under way.
    skip_ahead(63)
    assert listener.heard() == expected


@pytest.mark.stacks("postgres-redis", "mariadb-redis")
def test_a_change_that_commits_late_is_not_passed(listen, stack):
    listener = listen(Genre)
    other = stack.process()
    other.call(write)  # It has no such subscriber, and learns of the watch from the database.
    listener.heard()
    other.call(transaction.set_autocommit, False)
    late = other.call(write)
    assert write() == listener.heard()
    other.call(transaction.commit)
    assert listener.heard() == late


def test_an_async_subscriber_reads_past_the_cache(stack, no_subscribers):
    seen = []

    @subscriber(name="async", models=[Genre], owner="tests")
    async def handle(events):
        seen.append((context.bypassing.get(), await Genre.objects.acount()))

    assert publish() == "Delivered 1 event.\n"
    assert seen == [(True, 0)]


def test_one_that_nobody_runs_is_stalled(listen, skip_ahead):
    listen(Genre)
    skip_ahead(100)
    assert not controls.status()[0].stalled
    write()
    Outbox.objects.update(created="2020-01-01T00:00Z")
    assert controls.status()[0].stalled


@pytest.mark.parametrize(
    ("terms", "check"),
    [
        ({"models": ["app.Gnere"]}, "E010"),
        ({"models": []}, "E010"),
        ({"models": ["cachecontract.Outbox"]}, "E010"),
        ({"owner": " "}, "E004"),
        ({"timeout": 0}, "E005"),
    ],
)
def test_a_wrong_declaration_is_reported(no_subscribers, terms, check):
    subscriber(**{"name": "x", "models": [Genre], "owner": "tests"} | terms)(print)
    found = run_checks(tags=["models"], databases=[])
    assert [each.id for each in found if "subscriber" in each.msg] == [f"cachecontract.{check}"]
    with pytest.raises(InvalidContract, match=check):
        publishing.publish()


def test_a_wrong_name_or_function_is_refused(no_subscribers):
    subscriber(name="taken", models=Genre)(print)
    subscriber(name="taken", models=Genre)(print)
    for name, function in [("Taken", repr), ("a b", print), ("lazy", lambda events: (yield))]:
        with pytest.raises(InvalidContract):
            subscriber(name=name, models=Genre)(function)
