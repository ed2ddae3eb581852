import random
from decimal import Decimal
from itertools import product as combinations

from django.db import transaction
from django.utils.text import slugify

from testproject.shop.models import Category, Coupon, Product, Review, Shop

COUPON = "WELCOME10"

# Name, tagline, materials, and what each category sells.
SHOPS = [
    (
        "Copper Kettle",
        "Kitchenware that lasts",
        ["Copper", "Enamel", "Steel"],
        {
            "Baking": ["loaf tin", "mixing bowl", "pie dish"],
            "Coffee": ["dripper", "kettle", "mug"],
            "Pans": ["saucepan", "skillet", "stockpot"],
        },
    ),
    (
        "North Trail",
        "Gear for long walks",
        ["Canvas", "Ripstop", "Waxed"],
        {
            "Bags": ["daypack", "duffel", "hip pack"],
            "Camping": ["hammock", "tarp", "tent"],
            "Clothing": ["anorak", "cap", "gaiters"],
        },
    ),
    (
        "Grain and Knot",
        "Furniture in solid wood",
        ["Ash", "Oak", "Walnut"],
        {
            "Seating": ["bench", "chair", "stool"],
            "Storage": ["bookcase", "chest", "shelf"],
            "Tables": ["desk", "side table", "trestle"],
        },
    ),
]
REVIEWS = {3: "Does the job.", 4: "Well made, and it came quickly.", 5: "I use it every day."}


@transaction.atomic
def seed() -> list[Shop]:
    """Return the demo's shops, making those that are missing and leaving the rest as they are."""
    shops = []
    for name, tagline, materials, ranges in SHOPS:
        shop, created = Shop.objects.get_or_create(
            slug=slugify(name), defaults={"name": name, "tagline": tagline}
        )
        if created:
            _fill(shop, materials, ranges)
        shops.append(shop)
    return shops


def _fill(shop: Shop, materials: list[str], ranges: dict[str, list[str]]) -> None:
    rng = random.Random(shop.slug)
    Coupon.objects.create(shop=shop, code=COUPON, percent_off=10)
    for position, (name, things) in enumerate(ranges.items(), start=1):
        category = Category.objects.create(shop=shop, name=name, slug=slugify(name))
        for number, (material, thing) in enumerate(combinations(materials, things)):
            product = Product.objects.create(
                shop=shop,
                category=category,
                # Every shop uses the same SKUs, so only the tenant tells their entries apart.
                sku=f"SKU-{position}{number:02}",
                name=f"{material} {thing}",
                description=f"Our {material.lower()} {thing}, made in small batches.",
                price=Decimal(rng.randrange(12, 240)) - Decimal("0.05"),
                stock=rng.randrange(20, 80),
                featured=number % 4 == 0,
                attributes={"Material": material, "Guarantee": f"{rng.randint(2, 10)} years"},
            )
            Review.objects.bulk_create(
                Review(shop=shop, product=product, stars=stars, text=REVIEWS[stars])
                for stars in rng.choices(list(REVIEWS), k=rng.randint(1, 12))
            )
