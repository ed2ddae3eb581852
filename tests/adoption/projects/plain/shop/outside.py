from django.db import connection
from django.test import TestCase

from django_cachecontract.testing import advance_clock, assert_hits
from shop.models import Stock


class DeclaredOutsideWriters(TestCase):
    def test_their_writes_are_seen_within_the_bound(self):
        Stock.objects.create(pk=1)
        Stock.cached.by_id.get(1)
        connection.connection.execute("UPDATE shop_stock SET sold = 1")
        advance_clock(5)
        self.assertEqual(Stock.cached.by_id.get(1).sold, 1)
        with assert_hits(1):
            Stock.cached.by_id.get(1)
