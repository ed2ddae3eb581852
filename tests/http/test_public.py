"""``edge_cache``: public within the budget, and private at the first doubt."""

import random
import re
from unittest import mock

import django
import pytest
from django.conf.urls.i18n import i18n_patterns
from django.contrib import messages
from django.contrib.auth.models import User
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.db import OperationalError, transaction
from django.http import Http404, HttpResponse, HttpResponseNotModified
from django.middleware.csrf import get_token
from django.test import RequestFactory
from django.urls import path
from django.utils import translation
from django.utils.cache import has_vary_header
from django.utils.decorators import method_decorator
from django.views import View
from django.views.decorators.cache import cache_page

from django_cachecontract import bypass, scope, tenant
from django_cachecontract.http import edge_cache
from django_cachecontract.reads.rows import RowSource
from tests.app.models.pages import Leaflet, Poster
from tests.http import site as urls
from tests.http.site import CONDITIONAL, cache_control, is_private, is_public

pytestmark = pytest.mark.stacks("sqlite-embedded")

public = edge_cache(tenant_in="X-Shop")
LIFETIMES = ("s-maxage", "max-age", "stale-while-revalidate", "stale-if-error")
CLOUDFLARE = {
    "BACKEND": "django_cachecontract.http.backends.Cloudflare",
    "OPTIONS": {"zone_id": "zone", "token": "token", "api_url": "http://127.0.0.1"},
}


def lifetimes(response):
    found = cache_control(response)
    return [int(found[name]) for name in LIFETIMES]


def test_every_kind_of_view(site, get_both_ways):
    def page(*args):
        return HttpResponse(Leaflet.cached.plain.get(site.north.pk).text)

    async def apage(*args):
        return HttpResponse((await Leaflet.cached.plain.aget(site.north.pk)).text)

    for function in (page, apage):

        def with_get(method):
            return type("Page", (View,), {"get": method})

        for view in [
            public(function),
            public(with_get(function)).as_view(),
            public(with_get(function).as_view()),
            with_get(public(function)).as_view(),
            with_get(method_decorator(public)(function)).as_view(),
            method_decorator(public, name="dispatch")(with_get(function)).as_view(),
        ]:
            site.serve(view)
            response = get_both_ways()
            assert response.text == "north"
            assert is_public(response)
            assert response["Vary"] == "X-Shop"
            assert response["Surrogate-Key"]


def test_without_the_middleware_nothing_becomes_public(site):
    response = public(site.view("shared"))(RequestFactory().get("/"))
    assert response.text == "poster"
    assert "Cache-Control" not in response


def test_a_page_that_read_no_contract_is_left_alone(site, get):
    site.serve(public(site.view()))
    assert "Cache-Control" not in get()


@pytest.mark.parametrize("name", ["host", " Path ", "HOST"])
def test_host_and_path_need_no_vary(site, get, name):
    site.serve(edge_cache(tenant_in=name)(site.view("plain")))
    response = get()
    assert is_public(response)
    assert "Vary" not in response


def test_a_trusted_forwarded_host_is_in_vary_even_when_it_is_absent(site, get):
    site.settings(USE_X_FORWARDED_HOST=True)
    site.serve(edge_cache(tenant_in="host")(site.view("plain")))
    assert get()["Vary"] == "X-Forwarded-Host"


@pytest.mark.parametrize(
    "name", [None, "", "*", "X Shop", "A, B", "HTTP_X_SHOP", "Cookie", "session", "subdomain"]
)
def test_a_tenant_that_caches_cannot_see_is_refused(name):
    with pytest.raises(ImproperlyConfigured, match="tenant_in"):
        edge_cache(tenant_in=name)


class TestBudget:
    def test_the_tightest_bound_or_ttl_rules(self, site, get):
        for contracts, least, most in [
            (["plain"], 15, 30),  # It reads the other shop's key too: a miss, kept for 30 s.
            (["shared"], 45, 59),
            (["shared", "short_lived"], 1, 9),
        ]:
            site.serve(public(site.view(*contracts)))
            shared, *others = lifetimes(get())
            assert least <= shared <= most
            assert others == [0, 0, 0]

    def test_stale_windows_need_every_contract_to_allow_them(self, site, get):
        def view(request):
            Leaflet.cached.lenient.get(site.north.pk)
            return HttpResponse(site.read("shared") if request.GET else "")

        site.configure(TENANT_RESOLVER=lambda request: site.north.shop_id)
        site.serve(public(view))
        shared, _, *windows = lifetimes(get())
        assert min(windows) > 0
        assert shared + sum(windows) < 60
        assert lifetimes(get("/?more=1"))[2:] == [0, 0]

    @pytest.mark.stacks("sqlite-embedded", "postgres-redis")
    def test_age_and_all_lifetimes_fit_and_the_views_limits_hold(self, site, get, skip_ahead):
        chance, shared_pages = random.Random(6), 0
        site.configure(TENANT_RESOLVER=lambda request: site.north.shop_id)
        for _ in range(60):
            age = chance.choice([0, chance.uniform(0, 70)])
            asked = {n: chance.choice([0, 3, 20, 999]) for n in LIFETIMES if chance.random() < 0.3}

            def view(request, age=age, asked=asked):
                Leaflet.cached.lenient.get(site.north.pk)
                skip_ahead(age)
                given = ", ".join(f"{name.title()}={value}" for name, value in asked.items())
                return HttpResponse(headers={"Cache-Control": given})

            site.serve(public(view))
            response = get()
            if not is_private(response):
                shared_pages += 1
                shared, browser, *windows = found = lifetimes(response)
                assert age + shared + browser + 2 * max(windows) <= 60
                assert all(v <= asked.get(n, v) for n, v in zip(LIFETIMES, found, strict=True))
        assert shared_pages > 20

    def test_revalidation_that_the_view_demands_closes_the_windows(self, site, get):
        site.configure(TENANT_RESOLVER=lambda request: site.north.shop_id)
        for directive in ("Must-Revalidate", "proxy-revalidate"):
            site.serve(public(site.view("lenient", headers={"Cache-Control": directive})))
            assert lifetimes(get())[2:] == [0, 0]

    def test_the_way_to_the_edge_counts(self, site, get, skip_ahead):
        site.serve(public(lambda request: HttpResponse([site.read("shared"), skip_ahead(0.5)])))
        assert lifetimes(get())[0] <= 58

    def test_the_watermarks_age_counts(self, site, get, skip_ahead):
        def view(request):
            with scope():  # Proved at its start, and not again while that is within the bound.
                site.read("shared")
                skip_ahead(20)
                return HttpResponse(site.read("shared"))

        site.serve(public(view))
        assert 20 < lifetimes(get())[0] < 40

    def test_a_browser_gets_a_share_only_if_the_view_asks(self, site, get):
        site.serve(public(site.view("shared", headers={"Cache-Control": "max-age=3600"})))
        shared, browser, *_ = lifetimes(get())
        assert 0 < browser < shared < 60 - browser

    def test_a_page_that_stays_private_still_keeps_to_it(self, site, get):
        for given in [
            {"Cache-Control": "max-age=3600, stale-if-error=3600"},
            {"Expires": "Fri, 01 Jan 2100 00:00:00 GMT"},
            {"Last-Modified": "Sat, 01 Jan 2000 00:00:00 GMT"},
        ]:
            site.serve(public(site.view("shared", headers=given)))
            response = get(headers={"Authorization": "Bearer x"})
            assert is_private(response)
            found = cache_control(response)
            assert int(found["max-age"]) + int(found.get("stale-if-error", 0)) < 60

    def test_edge_side_includes_stay_switched_on(self, site, get):
        view = site.view("plain", headers={"Surrogate-Control": 'max-age=7, content="ESI/1.0"'})
        for each, said in [(view, "no-store"), (public(view), "max-age=7")]:
            site.serve(each)
            assert get()["Surrogate-Control"] == f'{said}, content="ESI/1.0"'

    def test_headers_aimed_at_cdns_only_shorten_it(self, site, get):
        given = {"CDN-Cache-Control": "max-age=7", "Surrogate-Control": "max-age=9999"}
        site.serve(public(site.view("shared", headers=given)))
        response = get()
        assert lifetimes(response)[0] == 7
        assert not any(name in response for name in given)


def set_a_cookie(get_response):
    def middleware(request):
        response = get_response(request)
        response.set_cookie("visitor", "1")
        return response

    return middleware


class TestFallingBack:
    @pytest.fixture
    def objection(self, site, get):
        """Why the view's page is private, or None if it is public."""
        site.configure(CACHE_STATUS=True)

        def objection(view, **options):
            site.serve(public(view))
            response = get(**options)
            if is_public(response):
                return None
            assert is_private(response)
            return re.search(r'private;desc="(.*)"', response["Server-Timing"])[1]

        return objection

    def test_for_the_request(self, site, objection):
        view = site.view("shared")
        for name, value in [
            ("Authorization", "Bearer x"),
            ("Authorization", ""),
            ("X-API-Key", "x"),
            ("Cookie", "sessionid=x"),
            ("Cookie", "jwt=x"),
        ]:
            assert objection(view, headers={name: value}) == "credentials"
        assert objection(view, REMOTE_USER="ann") == "credentials"
        assert objection(view, method="post") == "method"
        assert objection(view, method="head") is None
        assert objection(view, headers={"Cookie": f"csrftoken={'a' * 32}"}) is None

    def test_settings_say_what_credentials_are(self, site, objection):
        edge = {"HARMLESS_COOKIES": "_ga", "CREDENTIAL_HEADERS": ("x-token",)}
        site.configure(CACHE_STATUS=True, EDGE=edge)
        assert objection(site.view("plain"), headers={"Cookie": "_ga=1"}) is None
        assert objection(site.view("plain"), headers={"X-Token": "1"}) == "credentials"

    def test_for_what_the_view_did(self, site, get, objection):
        site.serve(site.view("shared_by_plan"), "^inner$")

        def doing(action):
            def view(request):
                response = HttpResponse(site.read())
                action(request, response)
                return response

            return view

        def in_many_scopes(request, response):
            for _ in range(40):
                with scope():
                    site.read()

        def uncommitted(request, response):
            with transaction.atomic():
                Poster.objects.update(text="draft")
                site.read("shared")
                transaction.set_rollback(True)

        as_south = tenant(site.south.shop_id)
        for expected, action in [
            (None, lambda request, response: None),
            ("session", lambda request, response: request.session.get("cart")),
            ("session", lambda request, response: request.user.is_authenticated),
            ("credentials", lambda request, response: setattr(request, "user", User())),
            ("csrf token", lambda request, response: get_token(request)),
            ("sets a cookie", lambda request, response: response.set_cookie("a", "b")),
            ("sets a cookie", lambda request, response: response.setdefault("Set-Cookie", "a=b")),
            ("sets a cookie", lambda request, response: messages.info(request, "Hello")),
            ("per-user data", lambda request, response: site.read("shared_by_plan")),
            ("per-user data", lambda request, response: get("/inner")),
            ("sensitive data", lambda request, response: site.read("secret")),
            ("several tenants", as_south(lambda request, response: site.read())),
            ("several tenants", scope()(as_south(lambda request, response: site.read()))),
            ("bypassed read", bypass()(lambda request, response: site.read("shared"))),
            ("bypassed read", uncommitted),
            ("too many scopes", in_many_scopes),
            ("stale read", lambda request, response: Leaflet.objects.update(text="new")),
        ]:
            assert objection(doing(action)) == expected

    def test_for_the_response(self, site, objection):
        for status in (201, 206, 302, 403, 500, 503):
            assert objection(site.view("plain", status=status)) == "status"
        for status in (301, 404, 410):
            assert objection(site.view("plain", status=status)) is None
        for name, value in [
            ("Cache-Control", "Private"),
            ("Cache-Control", "NO-STORE"),
            ("Cache-Control", "no-cache"),
            ("CDN-Cache-Control", "no-store"),
        ]:
            assert objection(site.view("plain", headers={name: value})) == "its own headers"
        assert objection(site.view("plain", headers={"Vary": "*"})) == "vary"
        for value in ("s-maxage=0", "max-age=soon", "s-maxage=-1"):
            view = site.view("plain", headers={"Cache-Control": value})
            assert objection(view) == "no time left"

    def test_for_a_page_that_the_view_did_not_build(self, site, get, objection):
        def missing(request):
            raise Http404(site.read())

        assert objection(missing) == "not the view's page"
        assert objection(lambda r: site.read() and HttpResponseNotModified())
        part = public(site.view("plain"))
        site.serve(lambda request: HttpResponse(b"Yours: " + part(request).content))
        assert is_private(get())

    if django.VERSION >= (6,):  # Not a skip, which CI counts as a failure.

        def test_for_a_nonce(self, site, objection):
            from django.middleware.csp import get_nonce

            site.middleware(above=["django.middleware.csp.ContentSecurityPolicyMiddleware"])
            assert objection(site.view("plain")) is None
            assert objection(lambda r: HttpResponse(f"{site.read()} {get_nonce(r)}")) == "csp nonce"

    def test_for_a_stale_read(self, site, objection):
        view = site.view("lenient")
        assert objection(view) is None
        Leaflet.objects.update(text="new")
        with mock.patch.object(RowSource, "load", side_effect=OperationalError):
            assert objection(view) == "stale read"

    @pytest.mark.parametrize("first", [True, False])
    def test_for_a_cookie_that_other_middleware_sets_even_on_a_304(self, site, get, first):
        site.middleware(above=[f"{__name__}.set_a_cookie", CONDITIONAL], first=first)
        site.serve(public(site.view("plain")))
        page = get()
        again = get(headers={"If-None-Match": page["ETag"]})
        assert again.status_code == 304
        assert is_private(page)
        assert is_private(again)

    def test_where_the_cdn_ignores_vary(self, site, get):
        site.configure(EDGE=CLOUDFLARE)
        site.serve(public(site.view("plain")))
        assert is_private(get())
        site.serve(edge_cache(tenant_in="host")(site.view("plain")))
        assert is_private(get(headers={"X-Forwarded-Host": "south.test"}))
        response = get()
        assert is_public(response)
        assert re.fullmatch(r"[0-9a-f]{16}(,[0-9a-f]{16})+", response["Cache-Tag"])
        assert is_public(get(headers={"Host": "north.test", "X-Forwarded-Host": "north.test"}))

    def test_behind_cloudflare_with_no_backend(self, site, objection):
        assert objection(site.view("plain"), headers={"CF-Ray": "1"}) == "vary"

    def test_for_a_304_whose_page_would_be_private(self, site, get):
        site.middleware(below=[CONDITIONAL])
        part = public(site.view("plain"))
        for view in [
            lambda request: HttpResponse(b"Yours: " + part(request).content),
            public(site.view("plain", headers={"CDN-Cache-Control": "no-store"})),
        ]:
            site.serve(view)
            again = get(headers={"If-None-Match": get()["ETag"]})
            assert again.status_code == 304
            assert is_private(again)


class TestLanguage:
    @pytest.fixture(autouse=True)
    def _locale(self, site):
        site.middleware(above=["django.middleware.locale.LocaleMiddleware"])
        yield
        translation.deactivate()

    def test_a_locale_varied_read_varies_by_what_may_choose_the_language(self, site, get):
        site.serve(public(site.view("translated")))
        response = get(headers={"Accept-Language": "de"})
        assert is_public(response)
        assert response["Vary"] == "X-Shop, Accept-Language, Cookie"

    def test_a_language_cookie_is_in_vary_whatever_was_read(self, site, get):
        site.serve(public(site.view("plain")))
        response = get(headers={"Cookie": "django_language=de"})
        assert is_public(response)
        assert has_vary_header(response, "Cookie")

    def test_a_language_in_the_path_needs_no_vary(self, site, get):
        site.serve(site.view())
        urls.urlpatterns[:] = i18n_patterns(path("", public(site.view("translated"))))
        site.settings(ROOT_URLCONF=type("Urls", (), {"urlpatterns": urls.urlpatterns}))
        response = get("/de/")
        assert is_public(response)
        assert response["Vary"] == "X-Shop"

    def test_a_path_without_the_language_does_need_it(self, site, get):
        site.serve(public(site.view("translated")))
        patterns = [*urls.urlpatterns, *i18n_patterns(path("other", site.view()))]
        site.settings(ROOT_URLCONF=type("Urls", (), {"urlpatterns": patterns}))
        assert has_vary_header(get(), "Cookie")


@pytest.mark.parametrize("side", ["above", "below"])
def test_a_304_has_the_pages_headers(site, get, side):
    site.configure(CACHE_STATUS=True)
    site.middleware(**{side: [CONDITIONAL]})
    site.serve(public(site.view("plain")))
    page = get()
    known = {"If-None-Match": page["ETag"]}
    again, other = get(headers=known), get(shop="south", headers=known)
    assert (again.status_code, other.status_code, other.text) == (304, 200, "south")
    assert is_public(again)
    assert (again["Vary"], again["Surrogate-Key"]) == (page["Vary"], page["Surrogate-Key"])
    assert again["Cache-Status"] == "cachecontract; hit"


def test_djangos_page_cache_does_not_keep_what_it_could_not_purge(site, get):
    site.serve(cache_page(600)(public(site.view("shared"))))
    get()
    Poster.objects.update(text="new")
    assert get().text == "new"


class TestDiagnosis:
    def test_each_outcome(self, site, get, skip_ahead):
        site.configure(CACHE_STATUS=True)
        site.serve(site.view("lenient"))
        assert get()["Cache-Status"] == 'cachecontract; fwd=miss; detail="cold"'
        response = get()
        assert response["Cache-Status"] == "cachecontract; hit"
        assert re.fullmatch(r'cachecontract;dur=\d+\.\d\d;desc="hit"', response["Server-Timing"])
        Leaflet.objects.update(text="new")
        with mock.patch.object(RowSource, "load", side_effect=OperationalError):
            assert get()["Cache-Status"] == 'cachecontract; fwd=stale; detail="served stale"'
        assert get()["Cache-Status"] == 'cachecontract; fwd=stale; detail="invalidated"'
        site.serve(bypass()(site.view("lenient")))
        response = get()
        assert response["Cache-Status"] == 'cachecontract; fwd=bypass; detail="bypassed"'

    def test_it_adds_to_what_others_said(self, site, get):
        site.configure(CACHE_STATUS=True)
        given = {"Cache-Status": "origin; hit", "Server-Timing": "db;dur=1"}
        site.serve(site.view("shared", headers=given))
        get()
        response = get()
        assert response["Cache-Status"] == "origin; hit, cachecontract; hit"
        assert re.fullmatch(r"db;dur=1, cachecontract;[^,]*", response["Server-Timing"])

    @pytest.mark.parametrize(
        ("setting", "debug", "shown"),
        [(None, True, True), (None, False, False), (False, True, False)],
    )
    def test_it_follows_debug(self, site, get, setting, debug, shown):
        site.configure(CACHE_STATUS=setting)
        site.settings(DEBUG=debug)
        site.serve(site.view("shared"))
        response = get()
        assert ("Cache-Status" in response, "Server-Timing" in response) == (shown, shown)


VARNISH = "django_cachecontract.http.backends.Varnish"
FASTLY = "django_cachecontract.http.backends.Fastly"


@pytest.mark.parametrize(
    ("edge", "found", "said"),
    [
        ({"backend": VARNISH}, "E040", "Did you mean 'BACKEND'"),
        ({"BACKEND": "varnish"}, "E041", VARNISH),
        ({"BACKEND": "decimal.Decimal"}, "E041", "BACKEND"),
        ({"TAG_HEADER": "My Tags"}, "E041", "TAG_HEADER"),
        ({"MAX_TAG_BYTES": 10}, "E041", "from 64"),
        ({"PURGE_AGAIN_AFTER": -1}, "E041", "positive"),
        ({"HARMLESS_COOKIES": ["a, b"]}, "E041", "list of names"),
        ({"BACKEND": VARNISH}, "E042", "urls"),
        ({"BACKEND": VARNISH, "OPTIONS": {"urls": ["cache:6091"]}}, "E042", "http://"),
        ({"BACKEND": FASTLY, "OPTIONS": {"service_id": "a", "token": "s3cret x"}}, "E042", "token"),
        ({"BACKEND": FASTLY, "OPTIONS": {"service_id": "a", "token": None}}, "E042", "token"),
        ({"BACKEND": FASTLY, "OPTIONS": {"service_id": "a", "token": "-a_1"}}, None, ""),
        ({"BACKEND": VARNISH, "OPTIONS": {"URLS": "http://a"}, "MAX_TAG_BYTES": "4000"}, None, ""),
    ],
)
def test_mistakes_in_the_settings_fail_a_check(settings, edge, found, said):
    settings.CACHECONTRACT = {"EDGE": edge}
    errors = [error for error in checks.run_checks(tags=["caches"]) if error.is_serious()]
    assert [error.id for error in errors] == [f"cachecontract.{found}"] * bool(found)
    assert said in str(errors and errors[0])
    assert "s3cret" not in str(errors)
