"""What was read for one tenant or one user is kept from shared caches."""

import asyncio
import io
from contextvars import ContextVar

import pytest
from asgiref.sync import async_to_sync, sync_to_async
from django.conf import settings
from django.db import connection
from django.http import FileResponse, Http404, HttpResponse, StreamingHttpResponse
from django.shortcuts import redirect
from django.template import engines
from django.template.response import SimpleTemplateResponse
from django.test import AsyncClient, RequestFactory
from django.views.decorators import cache
from django.views.decorators.cache import cache_page, never_cache

from django_cachecontract import bypass, scope, tenant
from django_cachecontract.context import current_scope, current_tenant
from django_cachecontract.http import HeadersAlreadySent, edge_cache
from django_cachecontract.middleware import CacheContractMiddleware
from tests.app.models.pages import Leaflet, Poster
from tests.http.site import CONDITIONAL, OURS, cache_control, is_private, is_public, resolve

pytestmark = pytest.mark.stacks("sqlite-embedded")

PUBLIC = {"Cache-Control": "public, s-maxage=600"}


def test_what_was_read_decides(site, get_both_ways):
    for contract, expected in {
        "plain": "private",
        "shared_personal": "private",
        "shared_by_plan": "private",
        "secret": "private, no-store",
        "shared_secret": "private, no-store",
        "shared": "public, s-maxage=600",
        "shared_translated": "public, s-maxage=600",
    }.items():
        site.serve(site.view(contract, "shared", headers=PUBLIC))
        for _ in ("miss", "hit"):
            response = get_both_ways()
            assert (response.status_code, response["Cache-Control"]) == (200, expected), contract


def test_the_views_directives_are_overruled_but_never_weakened(site, get):
    for given, expected in {
        "": "private",
        "Private": "private",
        "PUBLIC,S-MaxAge=60 ,Max-Age=5": "private, Max-Age=5",
        "public, public, s-maxage = 1, s-maxage=2": "private",
        'private="Set-Cookie, X-A", public': "private",
        'no-cache="X-A, public", must-revalidate': 'private, no-cache="X-A, public", must-revalidate',  # noqa: E501
        "No-Store, no-transform": "private, No-Store, no-transform",
        'x="open': 'private, x="open',
    }.items():
        site.serve(site.view("plain", headers={"cache-control": given, "Vary": "*"}))
        response = get()
        assert (response["Cache-Control"], response["Vary"]) == (expected, "*")
    site.serve(site.view("secret", headers={"Cache-Control": "must-understand, no-store"}))
    assert get()["Cache-Control"] == "private, no-store"


def test_headers_aimed_at_cdns_are_overruled(site, get):
    names = ["cdn-cache-control", "SURROGATE-CONTROL", "Cloudflare-CDN-Cache-Control"]
    given = dict.fromkeys(names, "max-age=600") | {"X-Accel-Expires": "600"}
    site.serve(site.view("plain", headers=given))
    response = get()
    assert [response[name] for name in given] == ["no-store"] * 3 + ["0"]


def test_errors_redirects_and_lazy_templates_are_private(site, get_both_ways):
    def raising(error):
        def view(request):
            site.read()
            raise error

        return view

    template = engines["django"].from_string("{{ text }}")
    for status, view in [
        (404, raising(Http404)),
        (500, raising(ValueError)),
        (301, lambda request: redirect(f"/{site.read()}/", permanent=True)),
        (200, lambda request: SimpleTemplateResponse(template, {"text": site.read})),
        (200, scope()(site.view("plain"))),
        (200, bypass()(site.view("plain"))),
    ]:
        site.serve(view)
        response = get_both_ways()
        assert response.status_code == status
        assert is_private(response)


@pytest.mark.stacks("postgres-embedded")
def test_a_per_schema_table_is_a_tenants_data(site, get, stack):
    def execute(sql):
        with connection.cursor() as cursor:
            cursor.execute(sql)

    def view(request):
        texts = []
        for schema in request.GET.getlist("schema"):
            execute(f"SET search_path = {schema}, public")
            texts.append(site.read("shared"))
        return HttpResponse(texts)

    for schema in ("east", "west"):
        execute(f"CREATE SCHEMA {schema}")
        stack.callback(execute, f"DROP SCHEMA {schema} CASCADE")
        execute(
            f"CREATE TABLE {schema}.app_poster AS SELECT id, '{schema}' AS text FROM app_poster"
        )
    site.serve(view)
    response = get("/?schema=east")
    assert response.text == "east"
    assert is_private(response)
    site.serve(edge_cache(tenant_in="path")(view))
    assert is_public(get("/?schema=west"))
    response = get("/?schema=east&schema=west")
    assert response.text == "eastwest"
    assert is_private(response)


def make_everything_public(get_response):
    def middleware(request):
        response = get_response(request)
        response["Cache-Control"] = "public, s-maxage=60"
        return response

    return middleware


def test_middleware_above_ours_cannot_make_it_public(site, get_both_ways):
    site.middleware(above=[f"{__name__}.make_everything_public"])
    site.serve(site.view("plain"))
    assert is_private(get_both_ways())


def reading(get_response):
    """Reads as the tenant, before or after the rest of the request."""

    def middleware(request):
        def read(when):
            if name := request.GET.get(when):
                with tenant(resolve(request)):
                    return getattr(Leaflet.cached, name).get(request.headers["X-Shop"])[0].text

        request.brand = read("before")
        response = get_response(request)
        read("after")
        return response

    return middleware


def test_what_middleware_above_ours_reads_counts(site, get_both_ways):
    site.middleware(above=[f"{__name__}.reading"])
    site.serve(cache_page(600)(lambda request: HttpResponse(request.brand, headers=PUBLIC)))
    for shop in ("north", "south"):
        response = get_both_ways("/?before=by_text", shop)
        assert response.text == shop
        assert is_private(response)

    site.serve(lambda request: StreamingHttpResponse([]), "^stream$")
    assert get_both_ways("/stream?after=secret_by_text")["Cache-Control"] == "private, no-store"

    site.serve(edge_cache(tenant_in="X-Shop")(site.view("shared")), "^public$")
    none, early, late = (
        set(get_both_ways(f"/public?{when}=by_text")["Surrogate-Key"].split())
        for when in ("never", "before", "after")
    )
    assert none < early == late


def test_the_middleware_works_without_a_handler(site):
    request = RequestFactory().get("/", headers={"X-Shop": "north"})
    assert is_private(CacheContractMiddleware(site.view("plain", headers=PUBLIC))(request))


@pytest.mark.parametrize("side", ["above", "below"])
def test_a_304_is_private_and_an_etag_is_one_tenants(site, get, side):
    site.middleware(**{side: [CONDITIONAL]})
    site.serve(site.view("plain", headers=PUBLIC))
    known = {"If-None-Match": get()["ETag"]}
    again, other = get(headers=known), get(shop="south", headers=known)
    assert (again.status_code, other.status_code, other.text) == (304, 200, "south")
    assert is_private(again)
    Leaflet.objects.update(text="new")
    assert get(headers=known).text == "new"


class Wrapped:
    """A request's proxy, as REST frameworks have."""

    def __init__(self, request):
        self._request = request

    def __getattr__(self, name):
        return getattr(self._request, name)


@pytest.mark.parametrize("how", ["plain", "read before", "wrapped", "template", "edge"])
def test_cache_page_hands_it_to_nobody_else(site, get_both_ways, how):
    cached = cache_page(600)(site.view("plain"))
    template = engines["django"].from_string("{{ text }}")
    views = {
        "plain": cached,
        "read before": lambda request: site.read() and cached(request),
        "wrapped": lambda request: cached(Wrapped(request)),
        "template": cache_page(600)(
            lambda r: SimpleTemplateResponse(template, {"text": site.read})
        ),
        "edge": edge_cache(tenant_in="X-Shop")(cached),
    }
    site.serve(views[how])
    assert [get_both_ways(shop=shop).text for shop in ("north", "south")] == ["north", "south"]


def test_cache_page_still_keeps_other_pages(site, get):
    site.serve(cache_page(600)(site.view("shared")))
    get()
    Poster.objects.update(text="new")
    assert get().text == "poster"


@pytest.mark.parametrize("place", [0, 1, -1])
def test_the_site_wide_cache_hands_it_to_nobody_else(site, get, place):
    *usual, ours = settings.MIDDLEWARE
    module = "django.middleware.cache"
    chain = [f"{module}.UpdateCacheMiddleware", *usual, f"{module}.FetchFromCacheMiddleware"]
    chain.insert(len(chain) if place == -1 else place, ours)
    site.settings(MIDDLEWARE=chain)
    site.serve(site.view("plain", headers=PUBLIC))
    for headers in ({}, {"Authorization": "Bearer x"}):
        pages = [get(shop=shop, headers=headers).text for shop in ("north", "south")]
        assert pages == ["north", "south"]


chosen = ContextVar("chosen", default="nobody")


def choosing(get_response):
    def middleware(request):
        token = chosen.set(request.headers["X-Shop"])
        try:
            return get_response(request)
        finally:
            chosen.reset(token)

    return middleware


class TestStreams:
    @pytest.fixture(params=["sync", "async"])
    def stream(self, request, site, get):
        """Serve a body that reads each contract. Returns the response, and a way to its body."""

        def chunks(contracts):
            for contract in contracts:
                yield site.read(contract)

        async def achunks(contracts):
            for contract in contracts:
                found = await getattr(Leaflet.cached, contract).aget_many([site.north.pk])
                yield "".join(leaflet.text for leaflet in found.values())

        async def collect(response):
            return b"".join([chunk async for chunk in response])

        def stream(*contracts, decorator=lambda view: view):
            body = (chunks if request.param == "sync" else achunks)(contracts)
            site.serve(decorator(lambda request: StreamingHttpResponse(body, headers=PUBLIC)))
            if request.param == "sync":
                return get(), lambda response: response.getvalue()
            return get(client=AsyncClient()), async_to_sync(collect)

        return stream

    def test_a_body_keeps_its_tenant_and_is_private(self, stream):
        response, body = stream("plain", "brief")
        assert is_private(response)
        assert body(response) == b"northnorth"
        assert (current_scope.get(), current_tenant.get()) == (None, None)

    def test_a_sensitive_read_raises(self, stream):
        response, body = stream("plain", "secret")
        with pytest.raises(HeadersAlreadySent, match=r"app\.Leaflet\.secret.*no-store"):
            body(response)

    def test_a_sensitive_read_is_allowed_under_no_store(self, stream):
        response, body = stream("secret", decorator=never_cache)
        assert "no-store" in cache_control(response)
        assert body(response) == b"north"

    def test_must_understand_takes_that_away(self, stream):
        decorator = cache.cache_control(no_store=True, must_understand=True)
        response, body = stream("secret", decorator=decorator)
        with pytest.raises(HeadersAlreadySent):
            body(response)

    def test_edge_cache_does_not_make_it_public(self, stream):
        response, body = stream("plain", decorator=edge_cache(tenant_in="X-Shop"))
        assert is_private(response)
        assert body(response) == b"north"

    def test_a_bodys_own_tenant_holds_across_yields_and_ends_with_it(self, site, get):
        ended = []

        def chunks():
            with scope(), tenant(site.south.shop_id):
                yield from (site.read() for _ in range(3))

        def watched():
            try:
                yield from chunks()
            finally:
                ended.append(site.read())

        site.serve(lambda request: StreamingHttpResponse(watched()))
        response = get()
        body = iter(response)
        assert [next(body), current_tenant.get(), next(body)] == [b"south", None, b"south"]
        response.close()  # The visitor has gone.
        assert ended == ["north"]
        assert (current_scope.get(), current_tenant.get()) == (None, None)

    def test_an_async_bodys_own_tenant_holds_across_yields(self, site, get):
        async def chunks():
            with tenant(site.south.shop_id):
                for _ in range(2):
                    yield (await Leaflet.cached.plain.aget(site.south.pk)).text
            yield (await Leaflet.cached.plain.aget(site.north.pk)).text

        async def collect(response):
            return [(chunk, current_tenant.get()) async for chunk in response]

        site.serve(lambda request: StreamingHttpResponse(chunks()))
        found = async_to_sync(collect)(get(client=AsyncClient()))
        assert found == [(b"south", None), (b"south", None), (b"north", None)]

    def test_a_body_keeps_what_a_router_may_go_by(self, site, get):
        async def achunks():
            yield await sync_to_async(chosen.get)()

        async def view(request):
            return StreamingHttpResponse(achunks())

        async def visit():
            response = await AsyncClient().get("/", headers={"X-Shop": "north"})
            return [chunk async for chunk in response]

        site.settings(MIDDLEWARE=[f"{__name__}.choosing", OURS])
        site.serve(lambda request: StreamingHttpResponse(chosen.get() for _ in "x"))
        assert get().getvalue() == b"north"
        site.serve(view)
        assert async_to_sync(visit)() == asyncio.run(visit()) == [b"north"]

    def test_a_file_is_left_alone_unless_its_view_read_private_data(self, site):
        def respond(view):
            request = RequestFactory().get("/", headers={"X-Shop": "north"})
            return CacheContractMiddleware(view)(request)

        response = respond(lambda request: FileResponse(io.BytesIO(b"x"), headers=PUBLIC))
        assert response["Cache-Control"] == PUBLIC["Cache-Control"]
        assert response.file_to_stream
        assert is_private(respond(lambda r: FileResponse(io.BytesIO(site.read().encode()))))
        disguised = respond(lambda request: FileResponse(site.read() for _ in "x"))
        with pytest.raises(HeadersAlreadySent):
            disguised.getvalue()


def test_a_request_inside_another_makes_the_outer_one_private(site, get):
    def outer(request):
        inner = RequestFactory().get("/", headers={"X-Shop": "south"})
        return HttpResponse(CacheContractMiddleware(site.view("plain"))(inner).content)

    site.serve(outer)
    response = get()
    assert response.text == "south"
    assert is_private(response)
