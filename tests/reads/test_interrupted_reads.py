"""A time limit or Ctrl-C at any line of a read leaves nothing held, and later reads right."""

from contextlib import suppress
from itertools import count

import pytest
from django.db import OperationalError

from django_cachecontract import scope, tenant
from django_cachecontract.backends.memory import memory
from django_cachecontract.compat.connections import is_held
from django_cachecontract.conf import config
from django_cachecontract.context import bypassing, current_scope, current_tenant
from django_cachecontract.reads import existence, single_flight
from django_cachecontract.reads.reloading import reload
from django_cachecontract.reads.source import computing
from django_cachecontract.testing import failing_loader
from tests.app.models.resilience import Spare
from tests.harness.crowds import configure, events, read, rename, settle
from tests.harness.factories import ShopFactory
from tests.harness.interrupts import SoftTimeLimit, Timeout, at_every_line

pytestmark = pytest.mark.stacks("postgres-redis", "sqlite-embedded")
WITHIN = ("reads/", "backends/memory.py", "freshness/")
_numbers = count()


def load(spare):
    rename(spare, f"name {next(_numbers)}")
    return lambda: Spare.cached.sturdy.get(spare.pk)


def fail(spare):
    """The interrupt may come while a failed load is letting go of what it holds."""
    load(spare)

    def read_and_fail():
        with failing_loader(), suppress(OperationalError):
            Spare.cached.by_id.get(spare.pk)

    return read_and_fail


def fetch(spare):
    read(spare)
    memory().clear()
    return lambda: Spare.cached.by_id.get_many([spare.pk, -next(_numbers)])


def hit(spare):
    read(spare)
    return lambda: Spare.cached.by_id.get(spare.pk)


def compute(spare):
    """A loader that reads another contract."""
    load(spare)
    return lambda: Spare.cached.label.get(spare.bin)


def reload_ahead(spare):
    load(spare)
    return lambda: reload(Spare.cached.by_id.contract, spare.shop_id, [(spare.pk,)])


def build_filter(spare):
    existence._filters.clear()
    codes = [f"absent {next(_numbers)}" for _ in range(existence.MISSES_BEFORE_BUILDING)]
    return lambda: (Spare.cached.by_code.get_many(codes), Spare.cached.by_code.get_many(["none"]))


def evict(spare):
    return lambda: Spare.cached.by_id.get_many([-next(_numbers) for _ in range(20)])


def variables():
    return [each.get() for each in (bypassing, computing, current_scope, current_tenant)]


def assert_nothing_is_held(stack, interruption):
    assert not single_flight.claims, interruption
    assert not is_held(memory()._lock)(), interruption
    for name in ("by_id", "sturdy", "label", "by_code"):
        for bound in getattr(Spare.cached, name).binder.known.values():
            assert bound.workload.permits.qsize() == config().MAX_CONCURRENT_LOADS, interruption
            assert not bound.workload.loading_threads, interruption


def assert_reads_are_right(spare, interruption):
    name = Spare.objects.get(pk=spare.pk).name
    assert read(spare) == read(spare, "sturdy") == name, interruption
    with scope(), tenant(spare.shop_id):
        assert Spare.cached.label.get(spare.bin) == [name], interruption
    for contract in ("by_id", "sturdy", "label"):
        counted = events(contract)
        assert not (counted["lease_waits"] or counted["wait_timeouts"]), interruption


def test_an_interrupted_read_leaves_nothing_behind(stack):
    # One kind of exception on each stack, since a run takes seconds.
    error = SoftTimeLimit if stack.redis else Timeout
    configure(stack, REDIS_TIMEOUT=20, LOAD_WAIT=5, PROCESS_MEMORY=30_000)
    spare = Spare.objects.create(shop=ShopFactory(), code="first")
    settle()
    kinds = [fail, load, fetch, hit, compute, reload_ahead, build_filter, evict]
    # Each line is interrupted once, by the first kind of read that reaches it.
    for interruption in at_every_line(error, within=WITHIN):
        for kind in list(kinds):
            do = kind(spare)
            with scope(), tenant(spare.shop_id):
                before = variables()
                with interruption:
                    do()
                assert variables() == before, interruption
            if interruption.place:
                break
            kinds.remove(kind)
        if interruption.place:
            assert interruption.escaped, interruption
            assert_nothing_is_held(stack, interruption)
            assert_reads_are_right(spare, interruption)
    assert not kinds
