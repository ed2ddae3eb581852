import dataclasses
import json
import logging
import re
from datetime import timedelta

import pytest
from django.core.serializers.json import DjangoJSONEncoder
from django.db import close_old_connections
from django.db.models.functions import Now

from django_cachecontract import clock, lifecycle
from django_cachecontract.backends.redis.client import redis_client
from django_cachecontract.models import Outbox
from django_cachecontract.monitoring import health, schedule
from django_cachecontract.monitoring.alerts import KINDS
from django_cachecontract.operations import audit, draining
from django_cachecontract.signals import alert_raised
from tests.harness import ROOT, wait_until
from tests.monitoring.helpers import LABEL, OWNER, add_sample, failing, kinds, make_gauge, read

one_stack = pytest.mark.stacks("sqlite-embedded")
with_redis = pytest.mark.stacks("sqlite-redis")
GOOD = {"process": 950, "miss": 50}


@one_stack
@pytest.mark.parametrize(
    ("before", "recent", "expected"),
    [
        (GOOD, GOOD, []),
        (GOOD, {"process": 500, "miss": 500}, ["hit-rate-cliff"]),
        (GOOD, {"process": 700, "miss": 300}, []),
        (GOOD, {"miss": 199}, []),
        (None, {"miss": 5_000}, []),
        (GOOD, {"process": 90_000, "miss": 2_000}, ["miss-storm"]),
        ({"process": 90_000, "miss": 2_000}, {"process": 90_000, "miss": 2_000}, []),
        (GOOD, {"process": 300, "bypass": 900, "bypass:disabled": 900}, []),
        (GOOD, {**GOOD, "bypass": 20, "bypass:unproven": 20}, ["bound-at-risk"]),
        (GOOD, {**GOOD, "bypass": 9, "bypass:unproven": 9}, []),
    ],
)
def test_traffic_is_judged_against_the_hour_before(stack, before, recent, expected):
    if before:
        add_sample(before, ago=1_200)
    add_sample(recent)
    assert kinds() == expected


@one_stack
@pytest.mark.parametrize(("age", "expected"), [(230, []), (250, ["bound-at-risk"])])
def test_a_stale_serve_near_the_bound(stack, age, expected):
    add_sample({"stale": 1, "stale:revalidating": 1}, peaks={"stale": age})
    assert kinds() == expected


@one_stack
@pytest.mark.parametrize(
    ("days", "hits", "expected"), [(6.9, 80, ["not-earning"]), (5, 80, []), (6.9, 95, [])]
)
def test_a_week_under_target_is_advice(stack, days, hits, expected):
    for ago in (days * 86_400, 86_400):
        add_sample({"process": hits, "miss": 100 - hits}, ago=ago)
    assert kinds() == expected
    assert health.report().healthy


@pytest.mark.stacks("sqlite-embedded", "postgres-redis", "mariadb-redis")
def test_an_alert_is_announced_once_by_all_processes_and_clears(
    stack, announced, caplog, skip_ahead
):
    gauge = make_gauge()
    read(gauge)
    gauge.save()
    with failing("app_gauge"):
        read(gauge)

    [alert] = health.check().alerts
    assert (alert.kind, alert.subject, alert.owner) == ("hidden-outage", LABEL, OWNER)
    assert not health.check().healthy
    assert stack.process().call(check_and_listen) == []
    assert announced == [("raised", "hidden-outage")]
    [record] = [r for r in caplog.records if r.levelno >= logging.WARNING]
    assert OWNER in record.message and alert.next_step in record.message

    draining.drain()
    skip_ahead(400)
    assert health.check().healthy
    assert announced[1:] == [("cleared", "hidden-outage")]


def check_and_listen():
    heard = []
    alert_raised.connect(lambda alert, **kwargs: heard.append(alert.kind), weak=False)
    health.check()
    return heard


def listen():
    alert_raised.connect(lambda alert, **kwargs: HEARD.append(alert.kind), weak=False)


def serve_later(gauge):
    schedule._timetable().flush = 0
    lifecycle._last_idle = clock.NEVER
    found = read(gauge).reading
    lifecycle.do_chores()
    close_old_connections()
    return found, sorted(HEARD)


HEARD = []


@pytest.mark.stacks("postgres-redis")
def test_a_hidden_outage_is_announced_while_the_database_is_really_down(stack, postgres):
    gauge, process = make_gauge(), stack.process()
    process.call(listen)
    assert process.call(serve_later, gauge) == (0, [])
    gauge.reading = 1
    gauge.save()
    postgres.stop()
    try:
        for _ in range(2):
            assert process.call(serve_later, gauge) == (
                0,
                ["database-unreachable", "hidden-outage"],
            )
        assert kinds() == ["database-unreachable"]
    finally:
        postgres.start()
    assert process.call(serve_later, gauge) == (1, ["database-unreachable", "hidden-outage"])
    assert "hidden-outage" in process.call(kinds)


@one_stack
def test_an_audit_failure_outlasts_the_next_audit(stack, skip_ahead):
    read(make_gauge())
    stack.raw_connection().execute("UPDATE app_gauge SET reading = 12345")
    audit.run(LABEL)
    [alert] = health.report().alerts
    assert (alert.kind, alert.level) == ("audit-failure", "critical")
    assert alert.message.startswith("1 checked, 1 wrong, in reading")

    assert audit.run(LABEL)[LABEL].wrong == 0
    assert health.report().alerts == [alert]
    skip_ahead(400)
    assert kinds() == []


@with_redis
def test_a_backlog_within_the_readers_bound_is_not_a_stuck_drain(stack):
    draining.drain()
    make_gauge()
    Outbox.objects.update(created=Now() - timedelta(seconds=140))
    add_sample(GOOD)
    assert kinds() == []
    add_sample(GOOD, label="shop.Product.by_id")
    assert kinds() == ["stuck-drain"]


def test_a_drain_is_stuck_only_if_readers_left_the_backlog_there(stack):
    draining.drain()
    make_gauge()
    # A writer may have numbered its change, which only in embedded mode is all that a drain does.
    waiting = 2 if stack.redis else Outbox.objects.filter(numbered=None).count()
    Outbox.objects.update(created=Now() - timedelta(minutes=10))
    [database] = health.report().databases
    assert (database.backlog, 600 <= database.backlog_age < 700) == (waiting, True)
    assert (database.watermark_age is not None) == bool(stack.redis)
    assert kinds() == []

    add_sample(GOOD)
    assert kinds() == ["stuck-drain"]
    draining.drain()
    assert kinds() == []
    assert health.report().databases[0].backlog == 0


@with_redis
def test_redis_down_and_back(stack, skip_ahead):
    gauge = make_gauge()
    stack.redis.kill()
    read(gauge, 3)
    report = health.report()
    assert [alert.kind for alert in report.alerts] == ["breaker-open"]
    assert (report.healthy, report.redis.breaker_open) == (False, True)
    as_json = json.loads(json.dumps(dataclasses.asdict(report), cls=DjangoJSONEncoder))
    assert [c["hits"] for c in as_json["contracts"] if c["label"] == LABEL] == [2]

    stack.redis.start()
    wait_until(lambda: not health.report().redis.error, interval=0.2)
    assert kinds() == ["breaker-open"]
    draining.drain()
    skip_ahead(400)
    assert kinds() == []


@with_redis
def test_a_full_redis(stack):
    gauge, server = make_gauge(), stack.redis.client()
    read(gauge)
    assert kinds() == []
    server.set("ballast", b"x" * 20_000_000)
    server.config_set("maxmemory", server.info()["used_memory"] + 1_000_000)
    assert kinds() == ["redis-memory"]

    server.config_set("maxmemory", 10_000_000)
    gauge.save()
    wait_until(lambda: not health.report().redis.error, interval=0.2)
    assert "cache-writes-failing" in kinds()


@with_redis
def test_a_redis_that_refuses_info_is_not_an_outage(stack):
    stack.redis.client().execute_command("ACL", "SETUSER", "default", "-info")
    assert kinds() == []
    assert not redis_client().breaker.is_open


def test_the_runbook_has_a_section_for_each_alert():
    text = (ROOT / "docs/runbook.md").read_text()
    sections = dict(re.findall(r"^## (.+)\n\n`([a-z-]+)`", text, re.MULTILINE))
    assert sections == {kind.title: name for name, kind in KINDS.items()}
