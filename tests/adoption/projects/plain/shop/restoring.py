"""Run by themselves: Django can't mix serialized_rollback with tests that flush without it."""

from django.test import TransactionTestCase

from shop.tests import Claims


class Restoring(Claims, TransactionTestCase):
    serialized_rollback = reset_sequences = True
