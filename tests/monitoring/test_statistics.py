import os
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from django.db import connection, connections, transaction
from django.test.utils import CaptureQueriesContext

from django_cachecontract import bypass, clock, lifecycle, signals
from django_cachecontract.models.statistics import Bucket, Monitor, Sample
from django_cachecontract.monitoring import figures, health, history, periods, schedule, statistics
from django_cachecontract.monitoring.figures import TOP
from django_cachecontract.monitoring.periods import ALL_TIME, DAY, HOUR, PERIODS, QUARTER, WEEK
from django_cachecontract.monitoring.storage import locked
from django_cachecontract.monitoring.survey import key_digest
from django_cachecontract.operations import controls
from tests.app.models.gauges import Gauge
from tests.harness import ROOT, wait_until
from tests.harness.inheritance import child_environment
from tests.monitoring.helpers import LABEL, add_sample, failing, make_gauge, read, state

one_stack = pytest.mark.stacks("sqlite-embedded")
each_vendor = pytest.mark.stacks("sqlite-embedded", "postgres-redis", "mariadb-redis")


def last_hour():
    statistics.catch_up()
    return figures.combined(history.series(LABEL, HOUR, periods.now()).values())


def finish_unit_later(seconds):
    """End a request, so many seconds from now."""
    now = clock.now
    clock.now = lambda: now() + seconds
    lifecycle.do_chores()


def read_and_roll_up(gauge, rounds):
    for _ in range(rounds):
        read(gauge, 10)
        statistics.catch_up(30)


def run_script(text):
    script = f"import django; django.setup()\nfrom tests.monitoring.helpers import *\n{text}"
    done = subprocess.run(
        [sys.executable, "-c", script],
        env=os.environ | child_environment(),
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (0, "")


@each_vendor
def test_the_figures_are_those_of_the_reads(stack):
    gauge = make_gauge()
    read(gauge, 4)
    gauge.save()
    read(gauge, 4)
    with bypass():
        read(gauge, 2)

    found, hour = state(), last_hour()
    assert (found.reads, found.hits, found.misses, found.bypasses) == (10, 6, 2, 2)
    assert found.hit_rate == 6 / 8
    assert hour.under("miss:") == {"cold": 1, "invalidated": 1}
    assert found.seconds_saved == pytest.approx(6 * hour["load_micros"] / 2 / 1e6)
    assert ("watermark" in history.by_contract(HOUR.span)[""].peaks) == bool(stack.redis)
    summary = statistics.summary(LABEL)
    assert (summary.hits, summary.reads, summary.writes) == (6, 10, 2)
    assert len(gauge.serial) < summary.mean_entry_size < 200


@each_vendor
def test_processes_that_flush_and_roll_up_at_once_lose_and_repeat_nothing(stack):
    gauge = make_gauge()
    processes = [stack.process() for _ in range(3)]
    for process in processes:
        process.start(read_and_roll_up, gauge, 15)
    for process in processes:
        process.result()
    assert [state(period).reads for period in PERIODS.values()] == [450] * 4


@one_stack
def test_a_process_flushes_between_requests_in_batches(stack):
    gauge, process = make_gauge(), stack.process()
    process.call(mock_interval, 1000)
    for _ in range(3):
        process.call(read, gauge, 5)
        process.call(finish_unit_later, 2)
    assert state().reads == 0
    process.call(finish_unit_later, 1000)
    assert state().reads == 15
    assert schedule.FLUSH_INTERVAL + lifecycle.IDLE_INTERVAL < 10


def mock_interval(seconds):
    schedule.FLUSH_INTERVAL = seconds


@one_stack
def test_without_celery_requests_roll_up_and_prune(stack, skip_ahead):
    skip_ahead(-30 * 86_400)
    add_sample({"miss": 1}, label="gone.Model.contract")
    statistics.catch_up()
    assert Bucket.objects.filter(contract="gone.Model.contract").count() == 5

    process = stack.process()
    for _ in range(2):
        process.call(read, make_gauge())
        process.call(finish_unit_later, 6)
    assert set(Bucket.objects.values_list("contract", flat=True)) == {"", LABEL}
    assert not Sample.objects.exists()


@one_stack
def test_samples_stay_bounded_between_checks(stack):
    Monitor.objects.create(checked=time.time() + 50)
    for _ in range(history.SAMPLES_PER_STEP - 10):
        add_sample({"miss": 1})
    process = stack.process()
    for _ in range(2):
        process.call(finish_unit_later, 6)
    assert not Sample.objects.exists()


@one_stack
def test_counts_are_flushed_at_exit_and_add_up_over_restarts(stack):
    make_gauge()
    for _ in range(2):
        run_script("read(Gauge.objects.get(), 7)")
    assert state().reads == 14


@one_stack
def test_a_test_run_leaves_nothing_in_the_real_database(stack):
    make_gauge()
    run_script(
        "from django.test import utils\n"
        "utils.setup_test_environment()\n"
        "read(Gauge.objects.get(), 7)\n"
        "utils.teardown_test_environment()"
    )
    assert state().reads == 0


@pytest.mark.stacks("postgres-redis")
def test_celery_checks_health_and_its_children_flush_as_they_leave(stack):
    gauge = make_gauge()
    settings = {"CELERY_WORKER_MAX_TASKS_PER_CHILD": 1, "CELERY_BEAT_SCHEDULE": {}}
    worker = stack.celery(beat=False, include=["tests.monitoring.tasks"], settings=settings)
    worker.call("tests.monitoring.tasks.read_gauge", gauge.pk, 3)
    wait_until(Sample.objects.exists)
    worker.call("tests.monitoring.tasks.run_health_task")
    assert Bucket.objects.get(span=ALL_TIME, contract=LABEL).hits == 2


@one_stack
def test_no_flush_shows_in_a_test(stack):
    gauge = make_gauge()
    read(gauge)
    schedule._timetable().flush = schedule._timetable().check = clock.NEVER
    signals.idle.send(None)
    assert not (Sample.objects.exists() or Bucket.objects.exists())
    with CaptureQueriesContext(connection) as queries:
        health.check()
    assert queries.captured_queries == []
    assert Bucket.objects.exists()


@each_vendor
def test_counts_wait_out_a_transaction_and_a_failure(stack):
    gauge = make_gauge()
    read(gauge, 3)
    with transaction.atomic():
        assert not statistics.flush()
        assert not Sample.objects.exists()
    with failing("cachecontract_sample"):
        assert not statistics.flush()
    assert state().reads == 3


@one_stack
def test_a_flush_gives_way_to_sqlites_writer(stack):
    read(make_gauge(), 3)
    writer = stack.raw_connection()
    writer.execute("BEGIN IMMEDIATE")
    sent = []
    with connection.execute_wrapper(lambda run, sql, *args: sent.append(sql) or run(sql, *args)):
        assert not statistics.flush()
    assert "PRAGMA busy_timeout = 50" in sent
    writer.execute("COMMIT")
    assert connection.cursor().execute("PRAGMA busy_timeout").fetchone() == (20_000,)
    assert state().reads == 3


@pytest.mark.stacks("postgres-embedded", "mariadb-redis")
def test_nobody_hangs_on_a_process_that_holds_the_lock(stack):
    def check():
        with closing(connections["default"]):
            read(make_gauge(), 2)
            return health.check(patience=0.05)

    health.check()
    with locked(1), ThreadPoolExecutor() as pool:
        assert pool.submit(check).result(60).healthy
    assert state().reads == 2


@one_stack
def test_each_period_adds_up_its_own_samples_and_storage_is_bounded(stack, skip_ahead):
    rng, added = random.Random(1), []
    for step in range(400):
        skip_ahead(rng.choice([7_000] if step < 150 else [1, 20, 300]))
        count = rng.randrange(1, 100)
        tenants = {f"{step}-{n}": n for n in range(TOP)}
        add_sample({"process": count}, tenants=tenants)
        added.append((Sample.objects.latest("pk").time, count))
        if rng.random() < 0.1:
            history.roll_up(30)
    history.roll_up(30)
    history.prune(now := periods.now())

    for period in (QUARTER, HOUR, DAY, WEEK):
        expected = sum(count for at, count in added if at >= period.starts(now)[0])
        assert history.sums(period, now)[LABEL].totals.hits == expected
        assert Bucket.objects.filter(span=period.span, contract=LABEL).count() <= period.length + 1
    assert history.by_contract(ALL_TIME)[LABEL]["process"] == sum(count for _, count in added)
    texts = Bucket.objects.values_list("figures", flat=True)
    assert max(len(figures.decode(text).tenants) for text in texts) == TOP


@one_stack
def test_the_busiest_tenants_and_keys_are_found_and_no_key_is_stored(stack):
    gauges = [make_gauge(f"secret-{n}") for n in range(TOP + 5)]
    for times, gauge in enumerate(gauges, 1):
        read(gauge, times)
    statistics.flush()
    read(gauges[-1], 5)
    statistics._progress().survey.due = 0

    hour, busiest = last_hour(), gauges[-1]
    assert figures.ranked(hour.tenants)[0] == (str(busiest.shop_id), TOP + 10)
    digest = key_digest(LABEL, (busiest.serial,))
    assert figures.ranked(hour.keys)[0] == (f"{digest} {busiest.shop_id}", TOP + 10)
    assert (len(hour.tenants), len(hour.keys), hour.peaks["keys"]) == (TOP, TOP, TOP + 5)
    assert not Bucket.objects.filter(figures__contains="secret").exists()


def read_and_flush(gauge):
    read(gauge)
    statistics._progress().survey.due = 0
    assert statistics.flush(30)


def survey_and_flush():
    statistics._progress().survey.due = 0
    assert statistics.flush(30)


@each_vendor
def test_an_erased_tenant_leaves_the_statistics_and_no_process_brings_it_back(stack):
    erased, kept, process = make_gauge(), make_gauge(), stack.process()
    for gauge in (erased, kept):
        read_and_flush(gauge)
    statistics.catch_up()
    process.call(read_and_flush, erased)  # A sample, not yet in the buckets.
    process.call(read, erased)  # And a hit that only its memory knows of.

    controls.erase(tenant=erased.shop_id)
    process.call(survey_and_flush)

    hour = last_hour()
    assert list(hour.tenants) == [str(kept.shop_id)]
    assert [key.split()[1] for key in hour.keys] == [str(kept.shop_id)]
    assert hour.totals().reads == 4


@one_stack
def test_an_erased_row_takes_its_key_with_it_even_once_deleted(stack):
    erased, other = make_gauge(), "shop.Product.by_sku"
    read_and_flush(erased)
    statistics.catch_up()
    read_and_flush(erased)
    add_sample({"process": 1}, label=other, keys={"digest 1": 1})
    Gauge.objects.all().delete()
    controls.erase(model=Gauge, pk=erased.pk)
    assert (last_hour().keys, last_hour().totals().reads) == ({}, 2)
    assert [held.keys for held in history.series(other, HOUR, periods.now()).values()] == [
        {"digest 1": 1}
    ]
