"""Nothing here knows of the cache. The settings' QUERIES caches every query."""

from django.core.paginator import Paginator
from django.shortcuts import get_object_or_404, render

from testproject.search.words import words_in
from testproject.shop.models import Shop

MAX_WORDS = 5


def results(request, shop):
    shop = get_object_or_404(Shop, slug=shop)
    products = shop.products.filter(active=True).order_by("name", "pk")
    for word in sorted(words_in(request.GET.get("q", "")))[:MAX_WORDS]:
        products = products.filter(words__shop=shop, words__text=word)
    return _page(request, shop, "results", products)


def reviews(request, shop):
    shop = get_object_or_404(Shop, slug=shop)
    return _page(request, shop, "reviews", shop.reviews.select_related("product").order_by("-pk"))


def _page(request, shop, template, rows):
    page = Paginator(rows, 12).get_page(request.GET.get("page"))
    return render(request, f"search/{template}.html", {"shop": shop, "page": page})
