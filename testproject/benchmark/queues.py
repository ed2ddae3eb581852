"""Measures counters and events on servers of its own, with ``fsync`` on.

    python -m testproject.benchmark.queues [hot-row] [page] [events] [latency] [--seconds 3]

It uses the soak's models.
"""

import argparse
import multiprocessing
import random
import statistics
import time
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from django.db import connection, transaction
from django.db.models import F
from django_redis import get_redis_connection

from testproject.soak.site import setup
from tests.harness.servers import PostgreSQL, Redis

WRITERS, ROUNDS, CHANGES = 8, 3, 20_000
BARE_INSERT = "INSERT INTO bare VALUES (1)"
_fork = multiprocessing.get_context("fork")


def hot_row(seconds):
    """Adds a second, by 8 processes on one row. Folding them is part of the time."""
    from django_cachecontract import tenant
    from django_cachecontract.counters.folding import When
    from django_cachecontract.operations import draining
    from testproject.soak.site.models import Account, Tally

    connection.cursor().execute("CREATE TABLE bare (n int)")
    redis = get_redis_connection()
    plain = Account.objects.filter(pk=Account.objects.create(tally_id=1, adds=0).pk)
    ways = {
        "update(F() + 1), on a table with no contract": lambda: plain.update(adds=F("adds") + 1),
        "one bare INSERT, the floor for add()": lambda: connection.cursor().execute(BARE_INSERT),
        "add()": lambda: Tally.cached.exact.add(1),
        "one HINCRBY, as hand-written code would buffer": lambda: redis.hincrby("bare", 1),
        "add() with max_loss": lambda: Tally.cached.lossy.add(1),
    }

    def write(add, start, counts):
        with tenant(1):
            add()
            start.wait()
            done, cpu, end = 0, time.process_time(), time.monotonic() + seconds
            while time.monotonic() < end:
                add()
                done += 1
        counts.put((done, time.process_time() - cpu))

    rates, costs, made = {name: [] for name in ways}, {name: [] for name in ways}, 0
    for name, add in [*ways.items()] * ROUNDS:
        connection.close()
        start, counts = _fork.Barrier(WRITERS + 1), _fork.Queue()
        for _ in range(WRITERS):
            _fork.Process(target=write, args=(add, start, counts)).start()
        start.wait()
        began = time.monotonic()
        done, cpu = map(sum, zip(*(counts.get() for _ in range(WRITERS)), strict=True))
        draining.fold(When.NOW)
        rates[name].append(done / (time.monotonic() - began))
        costs[name].append(cpu / done * 1e6)
        made += done + WRITERS
    tally = Tally.objects.get(pk=1)
    with connection.cursor() as cursor:
        [(inserted,)] = cursor.execute("SELECT count(*) FROM bare")
    buffered = int(redis.hget("bare", 1))
    assert plain.get().adds + inserted + buffered + tally.exact + tally.lossy == made
    baseline = statistics.median(next(iter(rates.values())))
    for name in ways:
        rate, cost = statistics.median(rates[name]), statistics.median(costs[name])
        print(
            f"{name}: {rate:,.0f} a second, {rate / baseline:.1f}x, {cost:.0f} µs of own CPU each"
        )


def page(seconds):
    """A page that queries its row, adds to it and shows the total, with a worker's folds."""
    from django_cachecontract import scope, tallies, tenant
    from django_cachecontract.queries import cached_queries
    from django_cachecontract.tasks import drain_outbox
    from testproject.soak.site.models import Tally

    end, next_drain, views = time.monotonic() + 3 * seconds, 0, 0
    before = tallies.totals()
    while time.monotonic() < end:
        if time.monotonic() > next_drain:
            drain_outbox()
            next_drain = time.monotonic() + 1
        with scope(), tenant(1), cached_queries():
            Tally.cached.exact.add(Tally.objects.get(pk=2))
            views += 1
            assert Tally.cached.exact.get(2) == views
    reads = tallies.totals() - before
    rate = 1 - (reads["miss"] + reads["bypass"]) / (2 * views)
    print(f"{views:,} views with a fold each second: {rate:.2%} of reads hit")


def events(seconds):
    """One-row changes through a subscriber that does nothing, with the numbering of the outbox."""
    from django_cachecontract.events import publishing, subscriber
    from testproject.soak.site.models import Counter

    subscriber(name="nothing", models=[Counter], owner="benchmark")(lambda events: None)
    publishing.catch_up("nothing")
    with transaction.atomic():
        Counter.objects.filter(pk=1).update(version=1)
        connection.cursor().execute(
            "INSERT INTO cachecontract_outbox (mark, payload) SELECT n, payload "
            "FROM generate_series(1, %s) n, "
            "(SELECT payload FROM cachecontract_outbox ORDER BY created DESC LIMIT 1) latest",
            [CHANGES - 1],
        )
    began, cpu = time.monotonic(), time.process_time()
    assert publishing.catch_up("nothing") == CHANGES
    rate, cost = CHANGES / (time.monotonic() - began), (time.process_time() - cpu) / CHANGES * 1e6
    print(f"{rate:,.0f} changes a second, {cost:.0f} µs of own CPU each")


@contextmanager
def _worker_with_beat(broker, directory):
    from celery import Celery

    def serve():
        app = Celery(broker=broker.url, fixups=[], include=["django_cachecontract.tasks"])
        app.conf.beat_schedule = {
            name: {"task": f"django_cachecontract.tasks.{name}", "schedule": 1}
            for name in ("drain_outbox", "publish_events")
        }
        schedule = f"--schedule={directory}/schedule"
        app.start(["--quiet", "worker", "--beat", "--concurrency=2", "--loglevel=ERROR", schedule])

    connection.close()
    worker = _fork.Process(target=serve)
    worker.start()
    try:
        yield
    finally:
        worker.terminate()
        worker.join()


def latency(seconds):
    """From before a write to the subscriber's call, under a real worker and beat."""
    from testproject.soak.site import subscribers
    from testproject.soak.site.models import Counter

    def heard():
        lines = subscribers.log.read_text().splitlines()
        return {pk: float(when) for when, _, pk in map(str.split, lines)}

    with TemporaryDirectory() as directory, Redis() as broker:
        subscribers.log = Path(directory, "events")
        subscribers.log.touch()
        with _worker_with_beat(broker, directory):
            while not heard():
                time.sleep(0.1)
            written = {}
            for pk in range(2, 42):
                written[str(pk)] = time.time()
                Counter.objects.filter(pk=pk).update(version=1)
                time.sleep(random.uniform(0, seconds / 5))
            while written.keys() - heard().keys():
                time.sleep(0.1)
        delays = [when - written[pk] for pk, when in heard().items() if pk in written]
    print(
        f"delivered after {statistics.median(delays):.2f} s (median), {max(delays):.2f} s (worst)"
    )


if __name__ == "__main__":
    measures = {"hot-row": hot_row, "page": page, "latency": latency, "events": events}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("only", nargs="*", help=", ".join(measures))
    parser.add_argument("--seconds", type=float, default=3, help="for each round")
    options = parser.parse_args()
    if unknown := {*options.only} - measures.keys():
        parser.error(f"There is no measure {unknown.pop()!r}.")
    with PostgreSQL("--fsync=on", "--full_page_writes=on") as postgres, Redis() as redis:
        setup.set_up(postgres, redis)
        for name, measure in measures.items():
            if name in (options.only or measures):
                measure(options.seconds)
