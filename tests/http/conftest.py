import time

import pytest
from asgiref.sync import async_to_sync
from django.test import AsyncClient, Client

from django_cachecontract import clock
from django_cachecontract.freshness import consumer
from django_cachecontract.http import purging
from tests.http.site import Site
from tests.http.standin import StandIn


@pytest.fixture
def site(stack):
    return Site(stack)


def fetch(path="/", shop="north", method="get", headers=None, client=None, **options):
    send = getattr(client or Client(raise_request_exception=False), method)
    if isinstance(client, AsyncClient):
        send = async_to_sync(send)
    return send(path, headers={"X-Shop": shop, **(headers or {})}, **options)


@pytest.fixture
def get():
    """Make a request as a new visitor."""
    return fetch


@pytest.fixture(params=["wsgi", "asgi"])
def get_both_ways(request):
    kind = Client if request.param == "wsgi" else AsyncClient
    return lambda *args, **kw: fetch(*args, client=kind(raise_request_exception=False), **kw)


@pytest.fixture
def skip_ahead(monkeypatch):
    """Move the engine's clock and the purger's."""
    skipped = []
    monkeypatch.setattr(clock, "now", lambda: time.monotonic() + sum(skipped))
    for module in (purging, consumer):
        monkeypatch.setattr(module, "time", lambda: time.time() + sum(skipped))
    # The engine's idea of when it last did its chores must not stay in the future.
    monkeypatch.setattr("django_cachecontract.lifecycle._last_idle", clock.NEVER)
    return skipped.append


class Cdn:
    def __init__(self, site, server, skip_ahead):
        self.site, self.server, self.skip_ahead = site, server, skip_ahead

    def use(self, name="Fastly", options=None, **edge):
        """Configure a backend, and get its first purge and that one's repeat out of the way."""
        self.site.configure(EDGE=self.server.settings(name, **options or {}) | edge)
        self.settle()

    def settle(self):
        self.purged()
        self.skip_ahead(11)
        self.purged()

    def purged(self):
        self.server.purged.clear()
        assert purging.run(time_limit=600) == len(self.server.purged)
        return set(self.server.purged)


@pytest.fixture
def cdn(site, skip_ahead, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with StandIn() as server:
        yield Cdn(site, server, skip_ahead)
