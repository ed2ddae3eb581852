"""A request belongs to the shop that its URL names: /shops/<shop>/..."""

from django.http import HttpRequest

from django_cachecontract import InvalidKey
from testproject.shop.models import Shop


def from_request(request: HttpRequest) -> Shop | None:
    if not hasattr(request, "shop"):
        slug = request.resolver_match and request.resolver_match.kwargs.get("shop")
        if not slug:
            return None
        try:
            request.shop = Shop.cached.by_slug.get(slug)
        except (Shop.DoesNotExist, InvalidKey):
            request.shop = None
    return request.shop
