"""Dealing with the writes of other processes: draining them, and catching up on them."""

from itertools import cycle, islice

from django.apps import apps
from django.db import connection

from ..store import data
from ..worker import Worker
from .bench import check_products, client, fetch, matching_products, warm
from .checks import require
from .writes import SHOP, WATCHED, restock


def save_products(pks):
    products = data.stored_products(pks)
    for pk in pks:
        restock(products[pk])


def background_work():
    client.background_work()


def elsewhere(count):
    """List products of the other shops, repeating them if need be."""
    pks = [pk for shop in data.SHOPS if shop != SHOP for pk in data.product_ids(shop)]
    return list(islice(cycle(pks), count))


def drain(bench):
    """Yield changes a second on a small backlog and on a large one, and how the cost grew."""
    outbox = apps.get_model("cachecontract", "Outbox")
    table = outbox._meta.db_table
    columns = ", ".join(f'"{f.column}"' for f in outbox._meta.concrete_fields if not f.primary_key)

    def seconds_per_change(copies):
        warm(client.product, {SHOP: WATCHED})
        cursor.execute(
            f"INSERT INTO {table} ({columns}) SELECT sample.* FROM generate_series(1, %s), sample",
            [copies],
        )
        changes = cursor.rowcount + len(WATCHED)
        writer.call("workloads.backlog.save_products", WATCHED)
        with bench.clock:
            client.background_work()
        require(not outbox.objects.filter(batch=None).exists(), "The drain left a backlog.")
        check_products(SHOP, WATCHED)
        return bench.clock.lap(changes)

    # A writer with no Redis leaves all delivery to the drain. Copies of its rows make a backlog.
    with Worker(BENCHMARK_SYSTEM="embedded") as writer, connection.cursor() as cursor:
        writer.call("workloads.backlog.save_products", elsewhere(bench.size(5000)))
        cursor.execute(
            f"CREATE TEMP TABLE sample AS SELECT {columns} FROM {table} WHERE batch IS NULL"
        )
        require(cursor.rowcount == bench.size(5000), f"Saves left {cursor.rowcount} outbox rows.")
        client.background_work()
        while True:
            small, large = seconds_per_change(2), seconds_per_change(200)
            yield 1 / small, 1 / large, large / small


def catch_up(bench):
    """Yield the time of a reader's first request after the writes."""
    pks = data.product_ids(SHOP, 20)
    with Worker() as writer:
        while True:
            warm(client.product, {SHOP: pks})
            writer.call(
                "workloads.backlog.save_products", [*elsewhere(bench.size(10_000) - 1), pks[0]]
            )
            writer.call("workloads.backlog.background_work")
            with bench.clock:
                answers = fetch(SHOP, pks)
            matching_products({SHOP: pks})(answers, pks)
            yield bench.clock.lap()
