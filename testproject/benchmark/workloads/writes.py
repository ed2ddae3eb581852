"""Writes, each followed by a read that has to see it."""

from decimal import Decimal
from functools import partial
from itertools import accumulate, cycle

from django.db import transaction

from ..store import data
from ..store.models import Category, Note, Product
from .bench import check_products, client, fetch, matching, request, warm
from .checks import require, same_rows

SHOP = data.SHOPS[0]
WATCHED = data.product_ids(SHOP, 5)


def restock(product):
    product.stock += 1
    product.save()


def save(bench):
    products = list(data.stored_products(data.product_ids(SHOP)).values())
    while True:
        warm(client.product, {SHOP: WATCHED})
        for product in cycle(products):
            with bench.clock, client.scope(), client.tenant(SHOP):
                restock(product)
            if not bench.running():
                break
        same_rows(fetch(SHOP, WATCHED), products[: len(WATCHED)])
        yield bench.clock.lap()


def transaction_of_saves(bench):
    products = list(data.stored_products(data.product_ids(SHOP, bench.size(1000))).values())
    while True:
        warm(client.product, {SHOP: WATCHED})
        with bench.clock, client.scope(), client.tenant(SHOP), transaction.atomic():
            for product in products:
                restock(product)
        check_products(SHOP, WATCHED)
        yield bench.clock.lap()


def zipf_mix(bench):
    """One shop's products, all warm at first. A request saves the last of the rows that it read."""
    pks = data.product_ids(SHOP, bench.size(data.PER_SHOP))
    popularity = list(accumulate(1 / rank for rank in range(1, len(pks) + 1)))
    latest = data.stored_products(pks)
    check = matching(latest)
    warm(client.product, {SHOP: pks})
    # Every system plays the same requests, since what one saves decides what the next misses.
    requests = bench.size(25)
    while True:
        for _ in range(requests):
            keys = bench.random.choices(pks, cum_weights=popularity, k=19)
            with bench.clock, client.scope(), client.tenant(SHOP):
                *answers, sold = [client.product(SHOP, pk) for pk in keys]
                restock(sold)
            check(answers, keys[:-1])
            require(sold.stock == latest[sold.pk].stock + 1, "A save started from an old row.")
            latest[sold.pk] = sold
        with bench.clock:
            client.background_work()
        check(data.stored_products([sold.pk]).values(), [sold.pk])
        yield bench.clock.lap(requests)


def bulk_writes(bench):
    while True:
        category = Category.objects.create(shop_id=SHOP, name="Clearance")
        rows = Product.objects.filter(category=category.pk)
        common = {"shop_id": SHOP, "category": category, "description": "Sale", "price": Decimal(5)}
        products = [
            Product(sku=f"BULK-{n}", name=f"Bulk {n:05}", stock=1, **common)
            for n in range(bench.size(10_000))
        ]
        steps = [
            partial(Product.objects.bulk_create, products),
            partial(client.update, rows, stock=2),
            category.delete,
        ]
        pk = category.pk
        yield tuple(timed_write(bench, step, pk) for step in steps)


def timed_write(bench, write, category):
    warm(client.in_category, {SHOP: [category]})
    with bench.clock:
        write()
    [listed] = request(client.in_category, SHOP, [category])
    stored = data.stored(Product, "category_id = %s ORDER BY name LIMIT 50", category)
    same_rows(listed, stored.values())
    return bench.clock.lap()


def no_contract(bench):
    note = Note.objects.create(text="")
    while True:
        while bench.running():
            note.text = str(bench.random.random())
            with bench.clock:
                note.save()
        saving = bench.clock.lap()
        while bench.running():
            with bench.clock:
                found = Note.objects.get(pk=note.pk)
            same_rows([found], [note])
        yield bench.clock.lap(), saving
