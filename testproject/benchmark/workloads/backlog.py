"""Draining the changes that writers left undelivered."""

from math import inf

from django.db import connection
from django.utils import timezone

from django_cachecontract.models import Outbox
from django_cachecontract.tasks import drain_outbox

from ..worker import Worker
from .bench import check_products, client, warm
from .checks import require
from .foreign import elsewhere
from .writes import SHOP, WATCHED

TABLE = Outbox._meta.db_table
TAKE_SAMPLE = f"CREATE TEMP TABLE sample AS SELECT payload FROM {TABLE} WHERE created >= %s"
COPY_SAMPLE = f"""
INSERT INTO {TABLE} (mark, payload)
SELECT 1 + abs(hashtextextended(gen_random_uuid()::text, 0) / 2), payload
FROM generate_series(1, %s), sample
"""


def drain(bench):
    """Yield changes a second on a small backlog and on a large one, and how the cost grew."""

    def seconds_per_change(copies):
        warm(client.product, {SHOP: WATCHED})
        writer.call("workloads.foreign.save_products", WATCHED)
        cursor.execute(COPY_SAMPLE, [copies])
        changes = cursor.rowcount + len(WATCHED)
        with bench.clock:
            delivered = drain_outbox(time_limit=inf)
        require(delivered == changes, f"The drain delivered {delivered} of {changes} changes.")
        require(not Outbox.objects.filter(numbered=None).exists(), "The drain left a backlog.")
        check_products(SHOP, WATCHED)
        return bench.clock.lap(changes)

    # A writer with no Redis leaves all delivery to the drain. Copies of its rows make a backlog.
    with Worker(BENCHMARK_SYSTEM="embedded") as writer, connection.cursor() as cursor:
        saves, started = bench.size(5000), timezone.now()
        writer.call("workloads.foreign.save_products", elsewhere(saves))
        cursor.execute(TAKE_SAMPLE, [started])
        require(cursor.rowcount == saves, f"{saves} saves left {cursor.rowcount} outbox rows.")
        drain_outbox()
        while True:
            small, large = seconds_per_change(2), seconds_per_change(200)
            yield 1 / small, 1 / large, large / small
