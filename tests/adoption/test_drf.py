from types import SimpleNamespace

import pytest
from django.core.exceptions import ImproperlyConfigured
from django.db.models import F, QuerySet
from django.db.models.sql import Query
from rest_framework import authentication, permissions
from rest_framework.response import Response

from django_cachecontract.middleware import CacheContractMiddleware
from django_cachecontract.testing import assert_hits
from testproject.shop.models import Product
from tests.adoption.examples import run_example
from tests.app.models.catalog import Item, ItemProxy
from tests.harness.factories import ProductFactory


def member_of(shop_id):
    return SimpleNamespace(pk=shop_id, shop_id=shop_id, is_authenticated=True)


class ShopToken(authentication.BaseAuthentication):
    def authenticate(self, request):
        return member_of(int(request.headers["Shop"])), None


@pytest.fixture
def call(product, rf, settings):
    resolver = run_example("rest-framework.md", "shop/tenancy.py").from_request
    settings.CACHECONTRACT = {"TENANT_RESOLVER": resolver}
    base = run_example("rest-framework.md", "shop/api.py").ProductViewSet

    def call(pk, method="get", data="", *, shop=product.shop_id, before=None, **attributes):
        kind = type("View", (base,), {"authentication_classes": [ShopToken], **attributes})
        view = kind.as_view({"get": "retrieve", "patch": "partial_update"})

        def respond(request):
            if before:
                before(request)
            return view(request, **{kind.lookup_field: str(pk)}).render()

        request = rf.generic(method, "/", data, "application/json", headers={"Shop": str(shop)})
        request.user = None
        return CacheContractMiddleware(respond)(request)

    return call


def test_the_tenant_comes_from_authentication(db, product, call, django_assert_num_queries):
    assert call(product.pk).data["name"] == "Kettle"
    with django_assert_num_queries(0), assert_hits(1):
        assert "private" in call(product.pk)["Cache-Control"]
    with assert_hits(0):
        assert call(product.pk, "patch", '{"name": "Teapot"}').status_code == 200
    assert call(product.pk).data["name"] == "Teapot"
    assert call(product.pk, shop=ProductFactory().shop_id).status_code == 404
    assert call("abc").status_code == 404
    by_sku = {"lookup_field": "sku", "cached_object": Product.cached.by_sku}
    assert call(product.sku, **by_sku).data["id"] == product.pk


def test_a_tenant_found_before_authentication_is_found_again(db, product, call):
    def read_as_the_sessions_user(request):
        request.user = member_of(product.shop_id)
        Product.cached.by_id.get(product.pk)

    options = {"before": read_as_the_sessions_user, "get_queryset": lambda _: Product.objects}
    assert call(product.pk, shop=ProductFactory().shop_id, **options).status_code == 404


def test_object_permissions_are_checked_on_a_hit(db, product, call):
    class Nobody(permissions.BasePermission):
        def has_object_permission(self, request, view, obj):
            return False

    call(product.pk)
    with assert_hits(1):
        assert call(product.pk, permission_classes=[Nobody]).status_code == 403
    assert call(product.pk, "patch", "{}", permission_classes=[Nobody]).status_code == 403


def test_the_views_own_filters_still_hide_rows(db, product, call):
    class Featured:
        def filter_queryset(self, request, queryset, view):
            return queryset.filter(featured=True)

    call(product.pk)
    rows = Product.objects
    for hiding in (
        rows.filter(active=False),
        rows.exclude(shop=product.shop),
        rows.filter(shop=product.shop_id + 1),
        rows.filter(category__name="None such"),
        rows.none(),
    ):
        assert call(product.pk, get_queryset=lambda _, rows=hiding: rows).status_code == 404
    assert call(product.pk, filter_backends=[Featured]).status_code == 404
    with assert_hits(0):
        assert call(product.pk, get_queryset=lambda _: rows.annotate(n=F("pk"))).status_code == 200


class HidingQuery(Query):
    def get_compiler(self, *args, **kwargs):
        self.set_empty()
        return super().get_compiler(*args, **kwargs)


class HidingQuerySet(QuerySet):
    def _fetch_all(self):
        self._result_cache = []


class HarmlessQuerySet(QuerySet):
    """Adds a method, and changes one that only writes."""

    def on_sale(self):
        return self.filter(active=True)

    def delete(self):
        return self.update(active=False)


def test_a_filter_that_is_added_as_the_query_runs_still_hides_rows(db, product, call):
    call(product.pk)
    for hiding in (QuerySet(Product, HidingQuery(Product)), HidingQuerySet(Product)):
        assert call(product.pk, get_queryset=lambda _, rows=hiding: rows).status_code == 404
    with assert_hits(1):
        call(product.pk, get_queryset=lambda _: HarmlessQuerySet(Product))


def test_a_write_cannot_reach_another_tenant_through_a_wide_queryset(db, product, call):
    wide = {"get_queryset": lambda _: Product.objects.all()}
    assert call(ProductFactory().pk, "patch", "{}", **wide).status_code == 404


def test_a_view_of_a_proxy_gets_the_proxy(db, product, call):
    def retrieve(view, request, pk):
        return Response(type(view.get_object()).__name__)

    item = Item.objects.create(shop=product.shop, code="A")
    view = {"cached_object": Item.cached.by_id, "get_queryset": lambda _: ItemProxy.objects}
    assert call(item.pk, retrieve=retrieve, **view).data == "ItemProxy"


def test_the_contract_must_match_the_lookup(db, product, call):
    with pytest.raises(ImproperlyConfigured, match="lookup_field, 'sku'"):
        call(product.sku, lookup_field="sku")
