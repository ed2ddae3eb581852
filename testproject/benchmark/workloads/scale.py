"""Large data and large projects."""

import mmap
from io import StringIO
from pathlib import Path

from django.core.management import call_command

from ..store import data
from ..worker import Worker
from .bench import Bench, check_products, client, fetch, matching_products, request, warm

ROWS_PER_SHOP = 100


def start_up(bench):
    """Yield the time from a new interpreter to its first read, with 100 more models."""
    project = {"BENCHMARK_EXTRA_MODELS": str(bench.size(100))}
    with Worker(**project) as worker:
        worker.call("store.data.migrate")
    while True:
        with Worker(**project) as worker, bench.clock:
            worker.call("workloads.scale.first_read")
        yield bench.clock.lap()


def first_read():
    call_command("check", stdout=StringIO())
    check_products(data.SHOPS[0], data.product_ids(data.SHOPS[0], 1))


def redis_memory():
    stats = client.redis.memory_stats()
    # Buffers of connections come and go, and are no part of what is stored.
    return stats["total.allocated"] - stats["clients.normal"]


def resident_memory():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def redis_bytes(bench):
    products = {shop: data.product_ids(shop) for shop in bench.shops}
    warm(client.product, {shop: pks[:1] for shop, pks in products.items()})
    before = redis_memory()
    warm(client.products, {shop: [list(pks)] for shop, pks in products.items()})
    added = redis_memory() - before
    for shop, pks in products.items():
        check_products(shop, pks[-5:])
    yield added / sum(len(pks) - 1 for pks in products.values())


def million_rows(bench):
    shops = range(1001, 1001 + bench.size(10_000))
    data.add_shops(shops, ROWS_PER_SHOP)
    # A new process, so that memory which earlier workloads freed can't hide growth.
    with Worker() as worker:
        yield worker.call("workloads.scale.read_shops", shops, bench.quick)


def read_shops(shops, quick):
    bench = Bench(quick, profile=False)
    warm(client.product, {data.SHOPS[0]: data.product_ids(data.SHOPS[0], 1)})
    memory_before, redis_before = resident_memory(), redis_memory()
    for shop in shops:
        pks = list(data.product_ids(shop, ROWS_PER_SHOP))
        with bench.clock:
            [found] = request(client.products, shop, [pks])
        matching_products({shop: pks})([found[pk] for pk in sorted(found)], pks)
    filling = bench.clock.lap()
    redis_per_row = (redis_memory() - redis_before) / (len(shops) * ROWS_PER_SHOP)
    for _ in range(bench.size(1000)):
        shop = bench.random.choice(shops)
        pks = bench.random.sample(data.product_ids(shop, ROWS_PER_SHOP), 20)
        with bench.clock:
            answers = fetch(shop, pks)
        matching_products({shop: pks})(answers, pks)
    return filling, bench.clock.lap(), redis_per_row, resident_memory() - memory_before
