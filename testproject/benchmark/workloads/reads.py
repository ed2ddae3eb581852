"""Reads in one thread."""

from itertools import count

from django.conf import settings

from ..store import data
from ..store.models import Category, Datasheet
from ..worker import Worker
from .bench import client, fetch, matching, matching_products, request, served_from, warm
from .checks import require, same_rows


def twenty_rows(bench, rows=20):
    products = bench.popular_products()
    yield from bench.warm_requests(client.product, products, rows, matching_products(products))


def one_row(bench):
    yield from twenty_rows(bench, rows=1)


def joined_rows(bench):
    products = bench.popular_products()
    check_products, check_categories = matching_products(products), matching(data.stored(Category))

    def check(answers, pks):
        check_products(answers, pks)
        require(
            all(type(each).category.is_cached(each) for each in answers), "A join was left out."
        )
        check_categories(
            [each.category for each in answers], [each.category_id for each in answers]
        )

    yield from bench.warm_requests(client.with_category, products, 20, check)


def wide_rows(bench):
    sheets = Datasheet.objects.bulk_create(
        Datasheet(shop_id=shop, revision=n, title=f"Sheet {n}")
        for shop in bench.shops
        for n in range(20)
    )
    stored = {sheet.pk: sheet for sheet in sheets}
    keys = {shop: [key for key in stored if stored[key].shop_id == shop] for shop in bench.shops}
    yield from bench.warm_requests(client.datasheet, keys, 20, matching(stored))


def list_of_fifty(bench):
    categories = {shop: data.category_ids(shop)[:5] for shop in bench.shops}
    check_products = matching_products({shop: data.product_ids(shop, 250) for shop in bench.shops})

    def check(lists, keys):
        check_products(lists[0], range(keys[0], keys[0] + data.PER_CATEGORY))

    yield from bench.warm_requests(client.in_category, categories, 1, check)


def get_many(bench):
    """Every row is warm, but each batch is new, so a cache of whole queries has to load it."""
    products = {shop: data.product_ids(shop) for shop in bench.shops}
    check = matching_products(products)
    warm(client.products, {shop: [list(pks)] for shop, pks in products.items()})
    while True:
        with served_from("process"):
            while bench.running():
                shop, pks = bench.draw(products, 100)
                with bench.clock:
                    [found] = request(client.products, shop, [pks])
                check([found[pk] for pk in sorted(found)], sorted(pks))
        yield bench.clock.lap()


def cold_miss(bench):
    for shop, pks in unread_products(bench):
        yield first_reads(bench, shop, pks, "miss")


def read_elsewhere(bench):
    with Worker() as other:
        for shop, pks in unread_products(bench):
            if settings.SYSTEM.caches_rows:
                other.call("workloads.reads.warm_products", shop, pks)
            yield first_reads(bench, shop, pks, "redis")


def warm_products(shop, pks):
    warm(client.product, {shop: pks})


def unread_products(bench):
    """Yield a new batch for each round, in a shop that has had a reader."""
    for turn in count():
        lap, place = divmod(turn, len(data.SHOPS))
        shop = data.SHOPS[place]
        first, *pks = data.product_ids(shop)[lap * 100 :][: bench.size(60) + 1]
        warm_products(shop, [first])
        yield shop, pks


def first_reads(bench, shop, pks, tier):
    stored = data.stored_products(pks)
    with served_from(tier):
        for pk in pks:
            with bench.clock:
                answers = fetch(shop, [pk])
            same_rows(answers, [stored[pk]])
    return bench.clock.lap()
