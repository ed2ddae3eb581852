"""Reads for cached fragments. A fragment depends on what it reads, and a hit reads nothing."""

from django import template

from testproject.shop.models import Category, Product, Review

register = template.Library()


@register.simple_tag
def categories():
    return Category.cached.menu.get()


@register.simple_tag
def featured_products():
    return Product.cached.featured.get()


@register.simple_tag
def products_in(category_id, *, besides=None, limit=None):
    return [each for each in Product.cached.in_category.get(category_id) if each.pk != besides][
        :limit
    ]


@register.simple_tag
def rating_of(product_id):
    return Review.cached.rating.get(product_id)


@register.simple_tag
def reviews_of(product_id):
    return Review.cached.newest.get(product_id)
