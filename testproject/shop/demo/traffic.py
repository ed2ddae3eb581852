"""Visitors and shopkeepers. Requests go through the whole middleware stack, with no socket."""

import random
from decimal import Decimal
from uuid import uuid4

from django.apps import apps
from django.core.management import CommandError
from django.db.models import F
from django.test import Client
from django.urls import reverse

from testproject.shop.demo.seed import COUPON, REVIEWS
from testproject.shop.models import Product, Shop


class Traffic:
    def __init__(self, shops: list[Shop], seed: int | None = 0) -> None:
        self.rng = random.Random(seed)
        self.client = Client(headers={"host": "localhost"}, raise_request_exception=False)
        on_sale = Product.objects.filter(shop__in=shops, active=True).order_by("pk")
        self.products = list(on_sale.select_related("shop", "category"))
        if not self.products:
            raise CommandError("The demo's shops have nothing on sale. Delete them to start over.")
        self.rng.shuffle(self.products)
        # A few products draw most of the visits.
        self.popularity = [1 / rank for rank in range(1, len(self.products) + 1)]
        self.new_orders: list[str] = []

    def choose_pages(self, count: int) -> list[str]:
        pages, self.new_orders = self.new_orders, []
        while len(pages) < count:
            product = self._choose_product()
            page = _url("product", product)
            weights = {
                page: 12,
                f"{page}?coupon={COUPON}": 1,
                reverse("shop:category", args=[product.shop.slug, product.category.slug]): 4,
                reverse("shop:home", args=[product.shop.slug]): 2,
                reverse("shop:directory"): 1,
                **_plain_orm_pages(product),
            }
            pages += self.rng.choices(list(weights), list(weights.values()))
        return pages

    def view(self, url: str) -> None:
        _expect(200, self.client.get(url))

    def write(self) -> None:
        product = self._choose_product()
        product.refresh_from_db(fields=["price", "stock"])
        if not product.stock:
            product.stock = 50
            product.save(update_fields=["stock"])
        self.rng.choice([self._buy, self._review, self._reprice])(product)

    def take_delivery(self) -> None:
        """Restock a whole shop in one statement."""
        shop = self._choose_product().shop
        Product.objects.filter(shop=shop).update(stock=F("stock") + 5)

    def _buy(self, product: Product) -> None:
        form = {"quantity": 1, "price_shown": product.price, "email": "visitor@example.com"}
        form["attempt"] = uuid4()
        response = _expect(302, self.client.post(_url("buy", product), form))
        self.new_orders.append(response.url)

    def _review(self, product: Product) -> None:
        stars, text = self.rng.choice(list(REVIEWS.items()))
        _expect(302, self.client.post(_url("review", product), {"stars": stars, "text": text}))

    def _reprice(self, product: Product) -> None:
        product.price = max(product.price + self.rng.choice([-1, 1]), Decimal("0.95"))
        product.save(update_fields=["price", "updated_at"])

    def _choose_product(self) -> Product:
        return self.rng.choices(self.products, self.popularity)[0]


def _url(name: str, product: Product) -> str:
    return reverse(f"shop:{name}", args=[product.shop.slug, product.sku])


def _plain_orm_pages(product: Product) -> dict[str, int]:
    if not apps.is_installed("testproject.search"):
        return {}
    search, word = reverse("search:results", args=[product.shop.slug]), product.name.split()[-1]
    return {f"{search}?q={word}": 2, reverse("search:reviews", args=[product.shop.slug]): 2}


def _expect(status, response):
    if response.status_code != status:
        raise CommandError(f"{response.wsgi_request.path} answered {response.status_code}.")
    return response
