"""What each writer does. Everything here runs in a process of its own, once Django is set up."""

import multiprocessing
import random
import time

import django
from django.conf import settings
from django.core.management import call_command
from django.db import connection
from django.db.models import F, Sum

WRITERS = 8
ROWS_PER_SHOP = 300
TITLES = {
    "save": "Get and save",
    "hot_pk": "One hot row, by pk",
    "hot_unique": "One hot row, by a unique key",
    "many": "`update()` of 200 to 300 rows",
}


def set_up(database, redis_url):
    """Without Redis, this is the plain ORM."""
    if "mysql" in database["ENGINE"]:
        import pymysql

        pymysql.install_as_MySQLdb()
    cache = {"BACKEND": "django_redis.cache.RedisCache", "LOCATION": redis_url}
    settings.configure(
        SECRET_KEY="benchmark",
        DATABASES={"default": database},
        DEFAULT_AUTO_FIELD="django.db.models.BigAutoField",
        INSTALLED_APPS=[__package__, *(["django_cachecontract"] if redis_url else [])],
        **({"CACHES": {"default": cache}} if redis_url else {}),
    )
    django.setup()
    call_command("migrate", run_syncdb=True, verbosity=0)
    from .models import Product, Shop

    Product.objects.bulk_create(
        Product(shop=shop, sku=f"k{number}", category=number % 5)
        for shop in Shop.objects.bulk_create(Shop(pk=pk + 1) for pk in range(WRITERS))
        for number in range(ROWS_PER_SHOP)
    )
    table = Product._meta.db_table
    connection.cursor().execute(f"ANALYZE {'TABLE' * (connection.vendor == 'mysql')} {table}")


def write(name, writer):
    """Adds one to the stock of some rows, and returns how many."""
    from .models import Product

    rows, first = Product.objects, writer * ROWS_PER_SHOP + 1
    if name == "save":
        product = rows.get(pk=first + random.randrange(ROWS_PER_SHOP))
        product.stock += 1
        product.save()
        return 1
    chosen = {
        "hot_pk": {"pk": 1},
        "hot_unique": {"shop": 1, "sku": "k0"},
        "many": {"pk__range": (first, first + random.randrange(199, ROWS_PER_SHOP))},
    }
    return rows.filter(**chosen[name]).update(stock=F("stock") + 1)


def keep_writing(name, writer, seconds, start, results):
    rows, writes = write(name, writer), 0
    start.wait()
    end, cpu = time.monotonic() + seconds, time.process_time()
    while time.monotonic() < end:
        rows += write(name, writer)
        writes += 1
    results.put((writes, rows, time.process_time() - cpu))
    connection.close()


def play(name, seconds):
    """Returns how many writes were made, and the writers' CPU time."""
    from .models import Product

    def stock():
        return Product.objects.aggregate(total=Sum("stock"))["total"]

    before = stock() + write(name, 0)  # The writers inherit a process that has written before.
    connection.close()
    context = multiprocessing.get_context("fork")
    start, results = context.Barrier(WRITERS), context.Queue()
    writers = [
        context.Process(target=keep_writing, args=(name, writer, seconds, start, results))
        for writer in range(WRITERS)
    ]
    for writer in writers:
        writer.start()
    writes, rows, cpu = map(sum, zip(*[results.get(timeout=60) for _ in writers], strict=True))
    for writer in writers:
        writer.join()
    assert stock() == before + rows, "a write was lost"
    return writes, cpu
