"""One scope and one tenant for each request."""

import asyncio
import gc
import weakref
from unittest import mock

import pytest
from asgiref.sync import async_to_sync
from django.db import connection
from django.http import HttpResponse
from django.test import AsyncClient, Client
from django.test.utils import CaptureQueriesContext

from django_cachecontract import TenantRequired, lifecycle, middleware, tallies
from django_cachecontract.context import current_scope, current_tenant
from testproject.shop.models import Shop
from tests.app.models.pages import Leaflet
from tests.http.site import resolve

pytestmark = pytest.mark.stacks("sqlite-embedded")


async def resolve_later(request):
    return await Shop.cached.by_slug.aget(request.headers["X-Shop"])


class Resolver:
    async def __call__(self, request):
        return await resolve_later(request)


async def async_page(request):
    [leaflet] = await Leaflet.cached.by_text.aget(request.headers["X-Shop"])
    return HttpResponse(leaflet.text)


@pytest.mark.parametrize("resolver", [resolve, f"{__name__}.resolve_later", Resolver()])
def test_each_kind_of_resolver_serves_each_kind_of_view(site, get_both_ways, resolver):
    site.configure(TENANT_RESOLVER=resolver)
    site.serve(site.view("plain"))
    site.serve(async_page, "^async$")
    for path in ("/", "/async"):
        for shop in ("north", "south"):
            assert get_both_ways(path, shop).text == shop
    assert (current_scope.get(), current_tenant.get()) == (None, None)


def test_the_tenant_is_resolved_once_and_only_when_needed(site, get_both_ways):
    resolver = mock.Mock(side_effect=resolve)
    site.configure(TENANT_RESOLVER=resolver)
    site.serve(site.view("shared"))
    site.serve(site.view("plain", "brief"), "^scoped$")
    assert get_both_ways().text == "poster"
    assert resolver.call_count == 0
    assert get_both_ways("/scoped").text == "northnorth"
    assert resolver.call_count == 1


def test_a_request_with_no_tenant_cannot_read_tenant_data(site, get):
    site.serve(site.view("plain"))
    with pytest.raises(TenantRequired):
        get(shop="nowhere", client=Client())


def test_concurrent_async_requests_keep_their_tenants(site):
    barrier = asyncio.Barrier(6)

    async def view(request):
        first = await async_page(request)
        await barrier.wait()
        return HttpResponse(first.content + (await async_page(request)).content)

    async def visit(shops):
        return await asyncio.gather(*(AsyncClient().get("/", headers={"X-Shop": s}) for s in shops))

    site.settings(MIDDLEWARE=["django_cachecontract.middleware.CacheContractMiddleware"])
    site.serve(view)
    shops = ["north", "south"] * 3
    assert [page.text for page in async_to_sync(visit)(shops)] == [shop * 2 for shop in shops]


def test_the_memo_lasts_for_one_request(site, get):
    site.serve(site.view("shared", "shared"))
    get(), get()
    counts = tallies.of("app.Poster.shared")
    assert (counts.miss, counts.process, counts.memo) == (1, 1, 2)


def test_the_memo_is_freed_without_the_garbage_collector(site, get):
    class Marker:
        pass

    markers = []

    def view(request):
        text = site.read("shared")
        [access] = current_scope.get().scoped_caches.values()
        access.memo["marker"] = marker = Marker()
        markers.append(weakref.ref(marker))
        return HttpResponse(text)

    site.serve(view)
    gc.disable()
    try:
        assert get().text == "poster"
        assert markers[0]() is None
    finally:
        gc.enable()


@pytest.mark.stacks("sqlite-embedded", "sqlite-redis")
def test_a_request_that_reads_nothing_does_no_io(site, get_both_ways, skip_ahead):
    site.serve(site.view("plain"), "^reads$")
    site.serve(site.view())
    get_both_ways("/reads")
    skip_ahead(100)
    assert lifecycle.has_chores()
    with (
        mock.patch.object(middleware, "sync_to_async") as hop,
        mock.patch("redis.connection.AbstractConnection.send_packed_command") as redis,
        mock.patch.object(lifecycle, "do_chores") as chores,
        CaptureQueriesContext(connection) as queries,
    ):
        response = get_both_ways()
    assert response.status_code == 200
    assert not (hop.called or redis.called or chores.called or queries.captured_queries)
    assert "Cache-Control" not in response


@pytest.mark.parametrize("due", [True, False])
def test_the_early_check_and_the_chores_run_when_they_are_due(site, get_both_ways, due):
    site.serve(site.view("plain"))
    steps = {"check_early": mock.DEFAULT, "do_chores": mock.DEFAULT}
    with mock.patch.multiple(
        lifecycle, needs_early_check=lambda: due, has_chores=lambda: due, **steps
    ) as called:
        assert get_both_ways().text == "north"
    assert [step.call_count for step in called.values()] == [due, due]
