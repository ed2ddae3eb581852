"""The pages that gunicorn and uvicorn serve."""

from django.apps import apps
from django.http import JsonResponse
from django.urls import path

client = apps.get_app_config("store").client


def shop_of(request):
    return request.resolver_match.kwargs["shop"]


def summary(products):
    return {"products": [[each.pk, each.name, str(each.price)] for each in products]}


def ids(request):
    return map(int, request.GET["ids"].split(","))


def sync_products(request, shop):
    return JsonResponse(summary([client.product(shop, pk) for pk in ids(request)]))


async def async_products(request, shop):
    return JsonResponse(summary([await client.aproduct(shop, pk) for pk in ids(request)]))


urlpatterns = [
    path("sync/<int:shop>/", sync_products),
    path("async/<int:shop>/", async_products),
    path("tiers/", lambda request: JsonResponse(client.tiers())),
]
