"""A disabled contract filters by tenant, and otherwise leaves a read to the ORM."""

from unittest import mock

import pytest
from django.db.backends.utils import CursorWrapper

from django_cachecontract import InvalidKey, TenantRequired, scope, tenant
from django_cachecontract.backends.memory import memory
from django_cachecontract.backends.redis.breaker import Breaker
from django_cachecontract.operations.controls import set_switch
from django_cachecontract.testing import capture_reads, failing_loader
from tests.app.models.settled import Banner
from tests.harness.factories import ShopFactory

pytestmark = pytest.mark.stacks("postgres-redis", "sqlite-embedded")


@pytest.fixture
def banner(stack):
    row = Banner.objects.create(shop=ShopFactory())
    with tenant(row.shop_id):
        Banner.cached.prompt.get(row.pk)
    return row


def test_it_still_filters_by_tenant(banner):
    set_switch(None, "off")
    with pytest.raises(TenantRequired):
        Banner.cached.prompt.get(banner.pk)
    with tenant(ShopFactory()), pytest.raises(Banner.DoesNotExist):
        Banner.cached.prompt.get(banner.pk)


def test_it_uses_no_redis_no_outbox_and_no_memory(banner):
    set_switch(None, "off")
    memory().clear()
    execute, sent = CursorWrapper._execute, []

    def noted(cursor, sql, *args):
        sent.append(sql)
        return execute(cursor, sql, *args)

    with tenant(banner.shop_id):
        Banner.cached.prompt.get(banner.pk)  # This one learns of the switch.
        with (
            mock.patch.object(Breaker, "call", side_effect=AssertionError),
            mock.patch.object(CursorWrapper, "_execute", noted),
            capture_reads() as reads,
        ):
            for _ in range(3):
                with scope():
                    assert Banner.cached.prompt.get(banner.pk).text == "old"
    assert [read.reasons for read in reads] == [("disabled",)] * 3
    assert sum("app_banner" in sql for sql in sent) >= 3
    assert not any("outbox" in sql for sql in sent)
    assert not list(memory().entries())


def test_its_instances_are_ordinary_from_the_read_that_learns_of_the_switch(stack, banner):
    other = Banner.objects.create(shop=banner.shop)
    stack.process().call(set_switch, None, "off")
    # With nothing in memory, the news comes with the fetch from Redis. No load of ours follows.
    with scope(), tenant(banner.shop_id), failing_loader():
        found = Banner.cached.prompt.get(other.pk)
    Banner.objects.update(text="somebody else's")
    found.save()
    assert Banner.objects.get(pk=other.pk).text == "old"


def test_it_needs_nobody_to_vary_by_until_it_is_enabled(banner):
    set_switch("app.Banner.personal", "off")
    with scope(), tenant(banner.shop_id):
        assert Banner.cached.personal.get("old") == [banner]
        set_switch("app.Banner.personal", "on")
        with pytest.raises(InvalidKey, match="varies by user"):
            Banner.cached.personal.get("old")
