"""500 contracts with every bucket of a week full. With ``-s``, this prints what the pages take."""

import logging
import random
import re
from statistics import median
from time import perf_counter

import pytest
from django.contrib.auth.models import User
from django.db import connection, transaction
from django.test import Client

from django_cachecontract import CachedRow, register
from django_cachecontract.contracts import registry
from django_cachecontract.models.statistics import Bucket, Sample
from django_cachecontract.monitoring import figures, health, history, periods
from django_cachecontract.monitoring.figures import PROJECT, TOP, Figures
from tests.app.models.gauges import Gauge
from tests.monitoring.helpers import OVERVIEW, PAGE

CONTRACTS = 500
COUNTED = [
    "memo", "process", "redis", "miss", "miss:cold", "miss:invalidated", "loads", "loaded_keys",
    "load_micros", "stored", "stored_bytes", "write:app_gauge:UPDATE:rows",
]  # fmt: skip


def busy(rng):
    return Figures(
        counts={
            name: rng.randrange(80, 100) * (50 if name == "process" else 1) for name in COUNTED
        },
        peaks={"keys": 500, "largest": 2_000, "watermark": 1},
        tenants={str(rng.randrange(10**6)): 9 for _ in range(TOP)},
        keys={f"{rng.getrandbits(48):012x} 123456": 9 for _ in range(TOP)},
    )


def measure():
    for number in range(CONTRACTS - len(registry.contracts())):
        terms = {"tenant": "shop", "owner": "scale", "max_stale": 5, "hit_rate_target": 0.9}
        register(Gauge, CachedRow(name=f"copy{number}", key=["serial"], **terms))
    labels, rng, now = [PROJECT, *registry.contracts()], random.Random(0), periods.now()
    variety = [busy(rng) for _ in range(50)]
    with transaction.atomic():
        for period in periods.PERIODS.values():
            places = [(period.span, label, s) for s in period.starts(now) for label in labels]
            history.insert({place: rng.choice(variety) for place in places})
    logging.disable(logging.WARNING)  # So much news at once is a miss storm.
    client = Client()
    client.force_login(User.objects.create(username="on-call", is_staff=True, is_superuser=True))

    def timed(action, *arguments):
        # Each time, every contract has news that must be rolled up first.
        sample = {label: rng.choice(variety) for label in labels}
        Sample.objects.create(time=periods.now(), figures=figures.encode(sample))
        began = perf_counter()
        action(*arguments)
        return perf_counter() - began

    jobs = {name: (client.get, f"{OVERVIEW}?period={name}") for name in ("hour", "week")}
    jobs["search"] = (client.get, f"{OVERVIEW}?period=hour&q=copy4")
    jobs |= {"contract": (client.get, PAGE), "check": (health.check,)}
    times = {name: median(timed(*job) for _ in range(5)) for name, job in jobs.items()}
    sent = []
    with connection.execute_wrapper(lambda run, sql, *args: sent.append(sql) or run(sql, *args)):
        html = client.get(OVERVIEW).text
    total = re.search(r"1 to 100 of (\d+)", html)[1]
    return times, html.count('<th scope="row"><a href'), total, len(sent), Bucket.objects.count()


@pytest.mark.stacks("postgres-redis")
def test_the_overview_lists_500_contracts_in_a_few_queries(stack):
    times, rows, total, queries, buckets = stack.process().call(measure)
    print(stack.name, {name: f"{seconds * 1000:.0f} ms" for name, seconds in times.items()})
    assert rows == 100 and int(total) >= CONTRACTS  # Functions are found later, and add a few.
    assert queries < 40
    assert buckets <= (CONTRACTS + 1) * 215
