"""The rows that every system starts from, and what the database holds now."""

from django.core.management import call_command
from django.db import connection

from . import forum_data
from .models import Product

SHOPS = range(1, 11)
PER_SHOP = 1000
PER_CATEGORY = 50

ADD_SHOPS = """
INSERT INTO store_shop (id, name)
SELECT n, 'Shop ' || n FROM generate_series(%(first)s::int, %(last)s) n
"""
ADD_CATEGORIES = """
INSERT INTO store_category (id, shop_id, name)
SELECT s * %(span)s + n * %(per_category)s, s, 'Category ' || n
FROM generate_series(%(first)s::int, %(last)s) s,
     generate_series(0, %(per_shop)s / %(per_category)s - 1) n
"""
ADD_PRODUCTS = """
INSERT INTO store_product
    (id, shop_id, category_id, sku, name, description, price, stock, active, updated_at)
SELECT id, s, id - mod(n, %(per_category)s), 'SKU-' || id, 'Product ' || id,
       repeat(md5(id::text) || ' ', 3), 1 + mod(id * 37, 10000) / 100.0, n, true, now()
FROM generate_series(%(first)s::int, %(last)s) s, generate_series(0, %(per_shop)s - 1) n,
     LATERAL (SELECT s * %(span)s + n AS id) ids
"""


def migrate():
    call_command("migrate", run_syncdb=True, verbosity=0, skip_checks=False)


def create():
    migrate()
    forum_data.create()
    add_shops(SHOPS, PER_SHOP)


def add_shops(shops, per_shop):
    sizes = {"span": PER_SHOP, "per_shop": per_shop, "per_category": PER_CATEGORY}
    with connection.cursor() as cursor:
        for statement in ADD_SHOPS, ADD_CATEGORIES, ADD_PRODUCTS:
            cursor.execute(statement, {"first": shops[0], "last": shops[-1], **sizes})
        # Rows that workloads create get ids beyond any that are given here.
        for table in "store_category", "store_product":
            cursor.execute(
                f"SELECT setval('{table}_id_seq', greatest(max(id), 1000000000)) FROM {table}"
            )
        cursor.execute("ANALYZE")


def product_ids(shop, count=PER_SHOP):
    return range(shop * PER_SHOP, shop * PER_SHOP + count)


def category_ids(shop):
    """A category has the id of its first product."""
    return product_ids(shop)[::PER_CATEGORY]


def stored(model=Product, where="true", *params):
    """Read rows by primary key. No system caches a raw query."""
    rows = model.objects.raw(f"SELECT * FROM {model._meta.db_table} WHERE {where}", params)
    return {row.pk: row for row in rows}


def stored_products(pks):
    return stored(Product, "id = ANY(%s)", list(pks))
