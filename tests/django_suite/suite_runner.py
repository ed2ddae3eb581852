"""Gives every model a contract, warms it before each test, and compares it with the ORM after."""

import sys
import unittest
from collections import Counter
from contextlib import ExitStack
from unittest import mock

from django.apps import apps
from django.conf import settings
from django.db import connection, router, transaction
from django.db.models import QuerySet
from django.test import TransactionTestCase, testcases
from django.test.runner import DiscoverRunner
from django.test.utils import iter_test_cases
from suite_differences import DIFFERENCES

from django_cachecontract import SHARED, CachedRow, bypass, cached_queries, register, scope, tallies

MAX_ROWS = 100
compared = Counter()


class Runner(DiscoverRunner):
    def build_suite(self, *args, **kwargs):
        suite = super().build_suite(*args, **kwargs)
        for model in apps.get_models(include_auto_created=True):
            meta = model._meta
            if meta.managed and not meta.proxy and meta.app_label != "cachecontract":
                register(model, CachedRow(name="by_pk", key=["pk"], tenant=SHARED))
        kept = [test for test in iter_test_cases(suite) if not is_known_to_differ(test)]
        return self.test_suite(kept)

    def run_checks(self, databases):
        """Some of Django's test models are wrong on purpose."""

    def run_suite(self, suite, **kwargs):
        with ExitStack() as stack:
            stack.enter_context(mock.patch.object(TransactionTestCase, "_callTestMethod", judge))
            if settings.CACHES_QUERIES:
                with cached_queries():  # Its patches must be inside the one below.
                    pass
                context = testcases._AssertNumQueriesContext
                stack.enter_context(mock.patch.object(context, "__exit__", ignore_the_count))
                stack.enter_context(mock.patch.object(QuerySet, "_fetch_all", fetch_twice()))
            return super().run_suite(suite, **kwargs)

    def suite_result(self, suite, result, **kwargs):
        queries = compared["queries"]
        print(f"{compared['rows']:,} cached rows were compared, and {queries:,} queries hit.")
        did_nothing = not compared["rows"] or (settings.CACHES_QUERIES and not queries)
        return super().suite_result(suite, result, **kwargs) + did_nothing


def is_known_to_differ(test):
    modes = ("always", "queries") if settings.CACHES_QUERIES else ("always",)
    return any(test.id() in tests.split() for mode in modes for tests in DIFFERENCES[mode].values())


def ignore_the_count(self, *error):
    return testcases.CaptureQueriesContext.__exit__(self, *error)


def fetch_twice():
    """Few tests repeat a query, so ask first with a clone. The test then gets the cached answer."""
    fetch_all = QuerySet._fetch_all

    def twice(rows):
        if rows._result_cache is None and not (rows.query.select_for_update or is_asking):
            is_asking.append(True)
            try:
                fetch_all(rows._chain().prefetch_related(None))
            except Exception:
                if connection.in_atomic_block and connection.vendor == "postgresql":
                    raise  # The transaction is lost, and this is the error that the test expects.
            finally:
                is_asking.pop()
        fetch_all(rows)

    is_asking = []
    return twice


def judge(test, method):
    models = models_of(test)
    keys = {model: [*stored_rows(model)] for model in models}
    for model in models:
        cached_rows(model, keys[model] + likely_next(keys[model]))
    with ExitStack() as stack:
        if settings.CACHES_QUERIES:
            stack.enter_context(cached_queries())
        before = query_hits()
        unittest.TestCase._callTestMethod(test, method)
        compared["queries"] += max(0, query_hits() - before)
    if not is_usable():
        return
    for model in models:
        stored = stored_rows(model)
        asked = [*dict.fromkeys([*keys[model], *stored])]
        if asked and len(stored) < MAX_ROWS:
            # On SQLite, not even the ORM finds a row by a time that the database wrote itself.
            stored = stored_rows(model, pk__in=asked)
            cached = cached_rows(model, asked)
            assert cached == stored, f"{model._meta.label}: cached {cached}, stored {stored}"
            compared["rows"] += len(stored)


def query_hits():
    own = [counts for label, counts in tallies.by_contract.items() if label.endswith(".queries")]
    return sum(counts.memo + counts.process for counts in own)


def models_of(test):
    if "default" not in test.databases or router.routers or not is_usable():
        return []
    label = type(test).__module__.partition(".")[0]
    return (
        [
            model
            for model in apps.get_app_config(label).get_models(include_auto_created=True)
            if "cached" in vars(model)
            and model._meta.can_migrate(connection)
            and is_readable(model)
        ]
        if apps.is_installed(label)
        else []
    )


_readable = {}


def is_readable(model):
    """A few models can't be loaded at all, or need what their own tests set up."""
    if model not in _readable:
        try:
            with transaction.atomic():
                stored_rows(model)
                _readable[model] = True
        except Exception as error:
            print(f"{model._meta.label} isn't compared: {error!r}", file=sys.stderr)
            _readable[model] = False
    return _readable[model]


def is_usable():
    if connection.needs_rollback or connection.closed_in_transaction:
        return False
    driver = connection.connection
    return not (
        connection.vendor == "postgresql" and driver and driver.info.transaction_status == 3
    )


def likely_next(keys):
    """So that a cached "no such row" has to be invalidated too."""
    highest = max((key for key in keys if type(key) is int), default=None)
    return [] if highest is None or highest > 2**30 else [highest + 1, highest + 2]


def described(row):
    return [repr(plain(vars(row).get(field.attname))) for field in row._meta.concrete_fields]


def plain(value):
    if isinstance(value, memoryview):
        return bytes(value)
    has_own_repr = type(value).__repr__ is not object.__repr__
    return value if has_own_repr else type(value)


def stored_rows(model, **filters):
    rows = QuerySet(model).filter(**filters).order_by()
    with bypass():
        return {row.pk: described(row) for row in rows[:MAX_ROWS].iterator()}


def cached_rows(model, keys):
    with scope():
        return {row.pk: described(row) for row in model.cached.by_pk.get_many(keys).values()}
