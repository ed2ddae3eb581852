"""Checks that a system gave the right answers, by the route that the workload claims."""

import time
from contextlib import contextmanager
from functools import cache
from itertools import count
from operator import attrgetter

from django.db import connection
from django.test.utils import CaptureQueriesContext


class CheckFailed(Exception):
    pass


def require(condition, problem):
    if not condition:
        raise CheckFailed(problem)


@cache
def columns_of(model):
    return attrgetter(*(field.attname for field in model._meta.concrete_fields))


def same_rows(answers, expected):
    got, wanted = ([columns_of(type(row))(row) for row in rows] for rows in (answers, expected))
    if got != wanted:
        raise CheckFailed(f"Expected {wanted}, got {got}.")


def until_cached(play, patience=10):
    """Call `play` until it no longer queries the store. A new contract takes a second to cache."""
    deadline = time.monotonic() + patience
    for attempt in count():
        connection.queries_log.clear()
        with CaptureQueriesContext(connection) as queries:
            play()
        if not any('FROM "store_' in query["sql"] for query in queries):
            return
        is_early = attempt < 3 or time.monotonic() < deadline
        require(is_early, f"Reads still query after {patience} s.")


@contextmanager
def served_from(tier, tiers):
    """Require that `tier` answered nine in ten of the reads that `tiers()` counts in the block."""
    before = tiers()
    yield
    counts = tiers() - before
    require(counts[tier] > 0.9 * counts.total(), f"Expected {tier} reads, got {dict(counts)}.")
