"""What the manual says holds with no set-up. Every test uses shop 1 and product 1, as does the
developer's own database, so any entry that leaked would be served.
"""

import os
from contextlib import suppress

from django.db import transaction
from django.test import TestCase, TransactionTestCase

from django_cachecontract import tenant
from django_cachecontract.testing import advance_clock, assert_hits, assert_misses
from shop.models import Product, Shop


def read():
    with tenant(1):
        return Product.cached.by_id.get(1).name


def create(name):
    return Product.objects.create(pk=1, shop=Shop.objects.create(pk=1), name=name)


class Claims:
    def setUp(self):
        with self.assertRaises(Product.DoesNotExist), assert_misses(1):
            read()
        self.name = f"{os.getpid()} {self._testMethodName}"[:50]
        self.product = create(self.name)
        self.assertEqual(read(), self.name)

    def test_caching_is_on(self):
        with assert_hits(1):
            self.assertEqual(read(), self.name)

    def test_a_write_invalidates_and_caching_resumes(self):
        Product.objects.update(name="Renamed")
        self.assertEqual(read(), "Renamed")
        with assert_hits(1):
            self.assertEqual(read(), "Renamed")

    def test_a_rollback_is_forgotten(self):
        with suppress(KeyError), transaction.atomic():
            Product.objects.update(name="Undone")
            self.assertEqual([read(), read()], ["Undone"] * 2)
            raise KeyError
        self.assertEqual(read(), self.name)

    def test_query_counts_never_vary(self):
        for turn in range(30):
            advance_clock(turn % 3 * 4 + 0.01)  # So that each periodic chore falls due.
            self.product.name = str(turn)
            with self.assertNumQueries(1):
                self.product.save()
            for queries in (1, 0):
                with self.assertNumQueries(queries):
                    self.assertContains(self.client.get("/1/?shop=1"), str(turn))

    async def test_async_code_sees_the_test_s_rows(self):
        await Product.objects.aupdate(name="Async")
        with tenant(1):
            self.assertEqual((await Product.cached.by_id.aget(1)).name, "Async")


class Wrapped(Claims, TestCase):
    pass


class WrappedAgain(Claims, TestCase):
    pass


class Committing(Claims, TransactionTestCase):
    pass


class CommittingAgain(Claims, TransactionTestCase):
    pass


class CommittingWithFewerApps(Claims, TransactionTestCase):
    available_apps = ["shop"]


class ClassData(TestCase):
    @classmethod
    def setUpTestData(cls):
        create("Class")
        read()

    def change(self):
        self.assertEqual(read(), "Class")
        Product.objects.update(name="Changed")
        self.assertEqual(read(), "Changed")

    test_one = test_two = change
