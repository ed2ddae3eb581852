"""Catching up on the writes of another process."""

from itertools import cycle, islice

from ..store import data
from ..worker import Worker
from .bench import client, fetch, matching_products, warm
from .writes import SHOP, restock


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


def catch_up(bench):
    """Yield the time of a reader's first request after the writes."""
    pks = data.product_ids(SHOP, 20)
    with Worker() as writer:
        while True:
            warm(client.product, {SHOP: pks})
            writer.call(
                "workloads.foreign.save_products", [*elsewhere(bench.size(10_000) - 1), pks[0]]
            )
            writer.call("workloads.foreign.background_work")
            with bench.clock:
                answers = fetch(SHOP, pks)
            matching_products({SHOP: pks})(answers, pks)
            yield bench.clock.lap()
