"""A site with a database for each tenant, whose contracts are all ``SHARED``."""

from contextvars import ContextVar
from unittest import mock

import pytest
from django.http import HttpResponse
from django.views.decorators.cache import cache_page

from django_cachecontract.http import edge_cache, purging
from django_cachecontract.http.backends import Fastly
from tests.app.models.pages import Poster
from tests.http.site import is_private, is_public, tags_of

pytestmark = pytest.mark.stacks("sqlite-embedded")

chosen = ContextVar("chosen", default="default")
public = edge_cache(tenant_in="X-Shop")


class Router:
    def db_for_write(self, model, **hints):
        return chosen.get() if model is Poster else None


@pytest.fixture
def page(site, stack):
    """A view that reads the poster of each database in X-Shop."""
    for alias in ("east", "west"):
        Poster.objects.using(stack.connect(alias)).create(pk=site.poster.pk, text=alias)
    site.settings(DATABASE_ROUTERS=[Router()])

    def read(alias):
        token = chosen.set(alias)
        try:
            return site.read("shared")
        finally:
            chosen.reset(token)

    return lambda request: HttpResponse(map(read, request.headers["X-Shop"].split()))


def test_a_page_is_private_and_not_in_the_page_cache(site, page, get_both_ways):
    site.serve(cache_page(600)(page))
    for shop, text in [("default", "poster"), ("east", "east"), ("west", "west")] * 2:
        response = get_both_ways(shop=shop)
        assert response.text == text
        assert is_private(response)


def test_a_public_page_holds_one_databases_data(site, page, get):
    site.serve(public(page))
    assert is_public(get(shop="east"))
    assert is_private(get(shop="east west"))
    assert is_private(get(shop="east default"))
    # The list of tenants is in the default database.
    site.serve(public(lambda request: site.read("plain") and page(request)))
    site.configure(TENANT_RESOLVER=lambda request: site.north.shop_id)
    assert is_public(get(shop="east"))


def test_a_write_purges_only_its_own_databases_pages(site, page, get, cdn):
    cdn.use()
    site.serve(public(page))
    east, west = tags_of(get(shop="east")), tags_of(get(shop="west"))
    Poster.objects.using("east").update(text="new")
    purged = cdn.purged()
    assert purged & east
    assert not purged & west


def test_the_time_limit_is_for_all_databases_together(site, page, cdn):
    site.configure(EDGE=cdn.server.settings())
    with mock.patch.object(Fastly, "purge", lambda *args: cdn.skip_ahead(1000)):
        assert purging.run(time_limit=600) == 1
