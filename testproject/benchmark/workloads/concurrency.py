"""Requests of 20 warm rows, on an event loop and in threads."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle
from time import perf_counter
from unittest import mock

from .bench import client, fetch, matching_products, served_from, warm

THREADS = 8


async def afetch(shop, pks):
    with client.scope(), client.tenant(shop):
        return [await client.aproduct(shop, pk) for pk in pks]


def async_rows(bench):
    products = bench.popular_products()
    check = matching_products(products)
    warm(client.product, products)

    async def play():
        with served_from("process"):
            while bench.running():
                shop, pks = bench.draw(products, 20)
                with bench.clock:
                    answers = await afetch(shop, pks)
                check(answers, pks)
        loop = asyncio.get_running_loop()
        with mock.patch.object(loop, "run_in_executor", wraps=loop.run_in_executor) as hop:
            await afetch(shop, pks)
        return bench.clock.lap(), hop.call_count

    with asyncio.Runner() as runner:
        while True:
            yield runner.run(play())


def threads(bench):
    """Yield the time that passes per request, with every thread busy."""
    products = bench.popular_products()
    check = matching_products(products)
    warm(client.product, products)

    def serve(requests, deadline):
        # Checking here would be on the clock, so a thread keeps its latest answers for later.
        latest = {}
        for served, (shop, pks) in enumerate(cycle(requests), 1):
            latest[pks] = fetch(shop, pks)
            if perf_counter() > deadline:
                return served, latest

    def draw():
        shop, pks = bench.draw(products, 20)
        return shop, tuple(pks)

    with ThreadPoolExecutor(THREADS) as pool:
        while True:
            queues = [[draw() for _ in range(10)] for _ in range(THREADS)]
            deadline = perf_counter() + 4 * bench.round_seconds
            with served_from("process"), bench.clock:
                results = list(pool.map(serve, queues, [deadline] * THREADS))
            for _, latest in results:
                for pks, answers in latest.items():
                    check(answers, pks)
            yield bench.clock.lap(sum(served for served, _ in results))
