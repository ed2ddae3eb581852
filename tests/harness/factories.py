"""Factories for the shop's models. Related rows share a shop unless told otherwise."""

from decimal import Decimal

from factory import SelfAttribute, Sequence, SubFactory
from factory.django import DjangoModelFactory


class ShopFactory(DjangoModelFactory):
    class Meta:
        model = "shop.Shop"

    slug = Sequence("shop-{}".format)
    name = Sequence("Shop {}".format)


class CategoryFactory(DjangoModelFactory):
    class Meta:
        model = "shop.Category"

    shop = SubFactory(ShopFactory)
    slug = Sequence("category-{}".format)
    name = Sequence("Category {}".format)


class ProductFactory(DjangoModelFactory):
    class Meta:
        model = "shop.Product"

    shop = SubFactory(ShopFactory)
    category = SubFactory(CategoryFactory, shop=SelfAttribute("..shop"))
    sku = Sequence("SKU-{}".format)
    name = Sequence("Product {}".format)
    price = Decimal("10.00")
    stock = 5


class ReviewFactory(DjangoModelFactory):
    class Meta:
        model = "shop.Review"

    product = SubFactory(ProductFactory)
    shop = SelfAttribute("product.shop")
    stars = 4
    text = "Well made."


class CouponFactory(DjangoModelFactory):
    class Meta:
        model = "shop.Coupon"

    shop = SubFactory(ShopFactory)
    code = Sequence("CODE{}".format)
    percent_off = 10
