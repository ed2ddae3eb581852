"""``check_every`` skips a scope's round trip, and hides only others' writes, only for that long."""

from contextlib import contextmanager
from unittest import mock

import pytest
from asgiref.sync import async_to_sync
from django.db import transaction
from django.db.backends.utils import CursorWrapper

from django_cachecontract import clock, scope, tenant
from django_cachecontract.backends.redis.breaker import Breaker
from django_cachecontract.reads import reader
from django_cachecontract.testing import capture_reads
from tests.app.models.settled import CHECK_EVERY, Banner
from tests.harness import wait_until
from tests.harness.crowds import advance, configure
from tests.harness.factories import ShopFactory

pytestmark = pytest.mark.stacks("postgres-redis", "sqlite-embedded")


def read(banner, contract="lazy"):
    with scope(), tenant(banner.shop_id):
        found = getattr(Banner.cached, contract).get(banner.pk)
    return getattr(found, "text", found)


def rewrite(pk, text="new"):
    Banner.objects.filter(pk=pk).update(text=text)


@contextmanager
def round_trips():
    made = []

    def noting(kind, name):
        call = getattr(kind, name)
        return mock.patch.object(kind, name, lambda *a, **k: made.append(name) or call(*a, **k))

    with noting(CursorWrapper, "_execute"), noting(Breaker, "call"):
        yield made


@pytest.fixture
def banner(stack, monkeypatch):
    monkeypatch.setattr(clock, "now", clock.now)
    configure(stack, REDIS_TIMEOUT=20)
    row = Banner.objects.create(shop=ShopFactory())

    def is_settled():
        with round_trips() as made:
            read(row)
        return not made

    read(row, "prompt")
    wait_until(is_settled, "a read with no round trip")
    return row


def test_a_scope_makes_no_round_trip_unless_another_contract_needs_one(banner):
    with round_trips() as made:
        assert [read(banner) for _ in range(5)] == ["old"] * 5
        assert not made
        read(banner, "prompt")
        assert made


def test_an_async_scope_needs_no_thread(banner):
    async def aread():
        with scope(), tenant(banner.shop_id):
            return (await Banner.cached.lazy.aget(banner.pk)).text

    with mock.patch.object(reader, "sync_to_async", side_effect=AssertionError):
        assert async_to_sync(aread)() == "old"


def test_another_process_s_write_shows_once_the_last_check_is_that_old(stack, banner):
    stack.process().call(rewrite, banner.pk)
    advance(CHECK_EVERY / 2)
    assert read(banner) == "old"
    advance(CHECK_EVERY / 2)
    assert read(banner) == "new"


def test_any_contract_s_check_counts(stack, banner):
    stack.process().call(rewrite, banner.pk)
    assert [read(banner, contract) for contract in ("lazy", "prompt", "lazy")] == [
        "old",
        "new",
        "new",
    ]


def test_a_loader_that_reads_it_is_as_fresh_as_its_own_contract(stack, banner):
    assert read(banner, "outer") == "old"
    stack.process().call(rewrite, banner.pk)
    assert read(banner, "outer") == "new"


def test_the_process_s_own_writes_are_never_hidden(banner):
    with transaction.atomic():
        rewrite(banner.pk, "uncommitted")
        assert read(banner) == "uncommitted"
        transaction.set_rollback(True)
    assert read(banner) == "old"
    rewrite(banner.pk)
    assert read(banner) == "new"


def test_a_listener_changes_nothing_about_a_read(banner):
    async def aread():
        with scope(), tenant(banner.shop_id):
            return [(await Banner.cached.lazy.aget(banner.pk)).text for _ in range(2)]

    with (
        mock.patch.object(reader, "sync_to_async", side_effect=AssertionError),
        mock.patch.object(reader.lookup, "read", side_effect=AssertionError),
        capture_reads() as reads,
    ):
        assert [read(banner), *async_to_sync(aread)()] == ["old"] * 3
    assert [each.outcomes for each in reads] == [{"process": 1}, {"process": 1}, {"memo": 1}]
