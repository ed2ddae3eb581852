"""Two tenants and two users behind a real Varnish, set up as the manual says."""

import shutil
import time
from http.client import HTTPConnection
from pathlib import Path
from threading import Event, Thread
from unittest import mock

import pytest
from django.contrib.auth.models import User
from django.contrib.staticfiles.storage import staticfiles_storage
from django.core.handlers.wsgi import WSGIHandler
from django.core.management import call_command
from django.core.servers.basehttp import ThreadedWSGIServer
from django.http import HttpResponse
from django.test import Client
from django.test.testcases import QuietWSGIRequestHandler
from django.views.static import serve

from django_cachecontract.http import backends, edge_cache, purging
from tests.app.models.pages import Leaflet
from tests.harness import Server, find_program, free_port, wait_until
from tests.harness.factories import ProductFactory
from tests.harness.waiting import PATIENCE
from tests.http import manual

pytestmark = pytest.mark.stacks("postgres-redis")


class Varnish(Server):
    ready_line = "said Child starts"

    def __init__(self, origin_port):
        self.program = find_program("varnishd")
        self.origin_port, self.purge_port = origin_port, free_port()

    def prepare(self):
        shutil.copy(Path(backends.__file__).with_name("varnish.vcl"), self.directory)
        vcl = manual.example("backend default").replace("8000", str(self.origin_port))
        (self.directory / "main.vcl").write_text(vcl)

    def command(self):
        return [
            *(self.program, "-F", "-j", "none", "-T", "none", "-s", "malloc,16m"),
            *("-n", self.directory / "work", "-f", self.directory / "main.vcl"),
            *("-a", f"{self.host}:{self.port}", "-a", f"purge={self.host}:{self.purge_port}"),
            *("-p", "thread_pools=1", "-p", "thread_pool_min=10", "-p", "vsl_space=1m"),
        ]

    def get(self, path="/", host="north.test", method="GET", **headers):
        connection = HTTPConnection(self.host, self.port, timeout=PATIENCE)
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        connection.request(method, path, headers={"Host": host, **headers})
        response = connection.getresponse()
        response.text = response.read().decode()
        response.is_hit = len(response.headers["X-Varnish"].split()) == 2
        connection.close()
        return response

    def settings(self):
        source = manual.example("purge-edge").replace("6091", str(self.purge_port))
        return manual.run(source)


@pytest.fixture(scope="module")
def origin():
    with ThreadedWSGIServer(("127.0.0.1", 0), QuietWSGIRequestHandler) as server:
        server.set_app(lambda *args: WSGIHandler()(*args))  # With each test's middleware.
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def varnish(site, origin):
    with Varnish(origin.server_port) as server:
        site.configure(
            TENANT_RESOLVER="tests.http.site.resolve", **server.settings()["CACHECONTRACT"]
        )
        yield server


def test_a_public_page_is_served_from_the_edge_until_celery_purges_it(site, varnish, stack):
    site.serve(manual.run(manual.example("def featured"))["featured"])
    kettle = ProductFactory(shop=site.north.shop, name="Kettle", featured=True)
    ProductFactory(shop=site.south.shop, name="Spade", featured=True)
    edge = varnish.settings()["CACHECONTRACT"]["EDGE"]
    site.configure(
        TENANT_RESOLVER="tests.http.site.resolve", EDGE=edge | {"PURGE_AGAIN_AFTER": 999}
    )
    stack.celery(settings={"CELERY_BEAT_SCHEDULE": varnish.settings()["CELERY_BEAT_SCHEDULE"]})
    wait_until(lambda: purging.status().last_success, "the first purge")

    for is_hit in (False, True):
        for host, text in [("north.test", "Kettle"), ("south.test", "Spade")]:
            page = varnish.get(host=host)
            assert (page.text, page.is_hit) == (text, is_hit)
            assert "Surrogate-Key" not in page.headers
    purged_before = purging.status().last_success
    kettle.name = "Teapot"
    kettle.save()
    wait_until(lambda: purging.status().last_success > purged_before, "the write's purge")
    assert varnish.get().text == "Teapot"
    assert varnish.get(host="south.test").is_hit


def test_with_purging_stopped_a_page_stays_within_its_budget(site, varnish):
    site.serve(edge_cache(tenant_in="host")(site.view("brief")))
    wait_until(lambda: varnish.get().is_hit, "a hit")
    Leaflet.objects.update(text="new")
    time.sleep(Leaflet.cached.brief.contract.max_stale)
    assert varnish.get().text == "new"


def test_a_purge_that_overtakes_its_page_is_repeated(site, varnish, skip_ahead):
    has_read, may_answer = Event(), Event()

    def slow_network(handler, *args, call=WSGIHandler.__call__):
        body = call(handler, *args)
        has_read.set()
        may_answer.wait(PATIENCE)
        return body

    site.serve(edge_cache(tenant_in="host")(site.view("plain")))
    purging.run()
    skip_ahead(11)
    purging.run()
    with mock.patch.object(WSGIHandler, "__call__", slow_network):
        visitor = Thread(target=varnish.get)
        visitor.start()
        assert has_read.wait(PATIENCE)
        Leaflet.objects.update(text="new")
        assert purging.run()
        may_answer.set()
        visitor.join()
    assert varnish.get().text == "north"
    skip_ahead(11)
    assert purging.run()
    assert varnish.get().text == "new"


def test_no_private_page_is_ever_shared(site, varnish):
    def account(request):
        who = request.headers.get("Authorization") or request.user.get_username()
        response = HttpResponse(f"{who} {site.read('personal')}")
        response["Cache-Control"] = "public, s-maxage=600"
        response["Surrogate-Control"] = "max-age=600"
        return response

    site.serve(account, "^(?:account|static)/")
    site.serve(edge_cache(tenant_in="host")(account), "^offered/")
    site.serve(site.view("plain"), "^tenant/")
    visitors = [("", {}), ("Bearer carl", {"Authorization": "Bearer carl"})]
    for name in ("ann", "bob"):
        client = Client()
        client.force_login(User.objects.create(username=name))
        visitors.append((name, {"Cookie": f"sessionid={client.cookies['sessionid'].value}"}))

    for path in ("/account/", "/account/x.css", "/static/x.0123456789ab.css", "/offered/x.css"):
        for shop in ("north", "south"):
            for who, headers in [*visitors, *reversed(visitors)]:
                page = varnish.get(path, "any.test", X_Shop=shop, **headers)
                assert (page.text, page.is_hit) == (f"{who} {shop}", False)
    # No cookie and no Vary: only Cache-Control keeps these two apart.
    for shop in ("north", "south"):
        assert varnish.get("/tenant/x.css", "any.test", X_Shop=shop).text == shop


def test_a_header_cannot_poison_another_tenants_page(site, varnish):
    site.settings(USE_X_FORWARDED_HOST=True)
    site.serve(edge_cache(tenant_in="host")(site.view("plain")))
    assert varnish.get(X_Forwarded_Host="south.test").text == "south"
    assert [varnish.get().text for _ in range(2)] == ["north", "north"]
    assert varnish.get().is_hit

    site.serve(edge_cache(tenant_in="X-Shop")(site.view("plain")), "^by-header$")
    for is_hit in (False, True):
        for shop in ("south", "north"):
            page = varnish.get("/by-header", "any.test", X_Shop=shop)
            assert (page.text, page.is_hit) == (shop, is_hit)


def test_only_the_purge_listener_purges_and_it_takes_a_full_batch(site, varnish, origin):
    site.serve(site.view())
    assert varnish.get(method="PURGE", Purge_Tags="a").status == 403
    batch = [f"{n:016x}" for n in range(backends.Varnish.batch_size)]
    purging.edge().backend.purge(batch)
    site.settings(MIDDLEWARE=[])  # So that the view answers 200 to a PURGE.
    for port, status in [(varnish.port, 403), (origin.server_port, 200)]:
        with pytest.raises(backends.PurgeFailed, match=f"{status}.*purge listener"):
            backends.Varnish(urls=f"http://127.0.0.1:{port}").purge(batch)


def test_the_shops_pages_and_static_files(site, varnish, tmp_path):
    product = ProductFactory(shop=site.north.shop, name="Kettle", featured=True)
    site.settings(STATIC_ROOT=tmp_path, STORAGES=manual.run(manual.example("STORAGES"))["STORAGES"])
    call_command("collectstatic", interactive=False, verbosity=0, ignore_patterns=["admin"])
    site.serve(lambda request, path: serve(request, path, tmp_path), "^static/(.*)$")
    hashed = staticfiles_storage.url("shop/shop.css")
    assert "immutable" in varnish.get(hashed).headers["Cache-Control"]
    assert varnish.get(hashed).is_hit
    assert "Cache-Control" not in varnish.get("/static/shop/shop.css").headers
    site.serve(site.view(), "^static/gone")
    assert "Cache-Control" not in varnish.get("/static/gone.0123456789ab.css").headers

    site.settings(ROOT_URLCONF="testproject.urls")
    site.configure(TENANT_RESOLVER="testproject.shop.tenancy.from_request")
    for path, is_public in [
        ("/", True),
        ("/shops/north/", True),
        (f"/shops/north/categories/{product.category.slug}/", True),
        (f"/shops/north/products/{product.sku}/", False),
    ]:
        pages = [varnish.get(path) for _ in range(2)]
        assert [(page.status, page.is_hit) for page in pages] == [(200, False), (200, is_public)]
    assert "Kettle" not in varnish.get("/shops/south/").text
