"""Counters and a subscriber in the soak: who adds, folds and publishes, and the verdict on them."""

import struct
import time
from collections import Counter, defaultdict
from pathlib import Path

from django.db import connection, transaction
from django.db.models import Sum

from django_cachecontract import tenant
from django_cachecontract.counters.folding import When
from django_cachecontract.events import publishing
from django_cachecontract.models.counters import CounterStep
from django_cachecontract.operations import draining

from .records import TALLIES, TENANTS
from .site import subscribers
from .site.models import Account, Tally

#: A row, and how many adds with ``max_loss`` are about to be made to it.
ATTEMPT = struct.Struct("<2i")
#: Seconds that an adder rests between its bursts.
rest = 0.05


def adder(chance, records):
    # Each row takes half a second's adds, so a loss at one time can't hide a double at another.
    pk, times = TALLIES[int(time.time() * 2) % len(TALLIES)], chance.randint(1, 40)
    with tenant(TENANTS[0]):
        with transaction.atomic():
            Account.objects.create(tally_id=pk, adds=times)
            for _ in range(times):
                Tally.cached.exact.add(pk)
            transaction.set_rollback(chance.random() < 0.1)
        with Path(records.name).with_suffix(".adds").open("ab") as attempts:
            attempts.write(ATTEMPT.pack(pk, times))
        for _ in range(times):
            Tally.cached.lossy.add(pk)
    time.sleep(rest)


def keeper(chance, records):
    """As a Celery worker, but it doesn't drain: the readers' watermark is under test too."""
    subscribers.log = Path(records.name).with_suffix(".events")
    draining.fold(When.NOW, 1)
    publishing.publish(0.5)
    time.sleep(chance.uniform(0, 0.6))


def attempts(directory):
    found = Counter()
    for path in directory.glob("*.adds"):
        for pk, times in ATTEMPT.iter_unpack(path.read_bytes()):
            found[pk] += times
    return found


def count_adds():
    """How many durable adds have committed. About as many were made with ``max_loss``."""
    try:
        return Account.objects.aggregate(adds=Sum("adds", default=0))["adds"]
    finally:
        connection.close()  # This process forks.


def catch_up(directory):
    """Publish what the killed processes left."""
    subscribers.log = directory / f"{time.time_ns()}.events"
    publishing.catch_up()


def judge_counters(directory):
    """A line for the report, and how often each promise was broken."""
    draining.fold(When.NOW)
    exact = dict(Account.objects.values_list("tally").annotate(Sum("adds")))
    tried, rows = attempts(directory), [*Tally.objects.all()]
    lost = tried.total() - sum(row.lossy for row in rows)
    line = f"{sum(exact.values()):,} durable adds, and {tried.total():,} with max_loss"
    return f"{line}, of which {lost:,} were lost with Redis or their process", {
        "wrong durable totals": sum(row.exact != exact.get(row.pk, 0) for row in rows),
        "totals that are over": sum(row.lossy > tried[row.pk] for row in rows),
        "steps left unfolded": CounterStep.objects.count(),
    }


def judge_events(directory, commits, pks):
    """Each commit is one statement, so each needs an event of its own, or a later "any row"."""
    lines = [
        line.split()
        for path in directory.glob("*.events")
        for line in path.read_text().splitlines()
    ]
    gaps = [float(line[0]) for line in lines if line[2:] == ["any"]]
    heard = defaultdict(set)
    for when, event_id, *named in (line for line in lines if len(line) > 2):
        for pk in named if float(when) > max(gaps) else ():
            heard[int(pk)].add(event_id)
    due = Counter(pks[key[:2]] for key, when in commits.items() if when > max(gaps))
    missed = sum(max(0, count - len(heard[pk])) for pk, count in due.items())
    line = f'{due.total():,} changes followed the last of {len(gaps)} "any row" events'
    return line, {"missed events": missed}
