import uuid
from decimal import Decimal

from django.core.exceptions import ValidationError
from django.core.validators import MaxValueValidator, MinValueValidator
from django.db import models
from django.db.models import Avg, Count, Q

from django_cachecontract import SHARED, BufferedCounter, CachedList, CachedRow, CachedValue


class Shop(models.Model):
    """The tenant."""

    slug = models.SlugField(unique=True)
    name = models.CharField(max_length=100)
    tagline = models.CharField(max_length=200, blank=True)

    class Meta:
        # Shared, because these are how a visitor finds a tenant in the first place.
        cache_contracts = [
            CachedRow(name="by_slug", key=["slug"], tenant=SHARED, owner="platform", max_stale=30),
            CachedList(
                name="directory",
                key=[],
                order_by=["name"],
                limit=100,
                tenant=SHARED,
                owner="platform",
                max_stale=60,
                stale_if_error=True,
            ),
        ]

    def __str__(self) -> str:
        return self.name


class Category(models.Model):
    shop = models.ForeignKey(Shop, models.CASCADE, related_name="categories")
    slug = models.SlugField()
    name = models.CharField(max_length=100)

    class Meta:
        verbose_name_plural = "categories"
        constraints = [models.UniqueConstraint(fields=["shop", "slug"], name="category_slug")]
        cache_contracts = [
            CachedRow(name="by_slug", key=["slug"], tenant="shop", owner="catalog", max_stale=30),
            CachedList(
                name="menu",
                key=[],
                order_by=["name"],
                limit=20,
                tenant="shop",
                owner="catalog",
                max_stale=30,
                stale_if_error=True,
            ),
        ]

    def __str__(self) -> str:
        return self.name

    def clean(self) -> None:
        if self.pk and self.products.exclude(shop=self.shop_id).exists():
            raise ValidationError({"shop": "This category holds another shop's products."})


class Product(models.Model):
    shop = models.ForeignKey(Shop, models.CASCADE, related_name="products")
    category = models.ForeignKey(Category, models.CASCADE, related_name="products")
    sku = models.SlugField("SKU", max_length=32)
    name = models.CharField(max_length=200)
    description = models.TextField(blank=True)
    price = models.DecimalField(max_digits=10, decimal_places=2, validators=[MinValueValidator(0)])
    stock = models.PositiveIntegerField(default=0)
    active = models.BooleanField(default=True)
    featured = models.BooleanField(default=False)
    attributes = models.JSONField(default=dict, blank=True)
    views = models.PositiveBigIntegerField(default=0, db_default=0, editable=False)
    updated_at = models.DateTimeField(auto_now=True)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["shop", "sku"], name="product_sku")]
        # The others defer views, so that counting one doesn't evict them.
        cache_contracts = [
            BufferedCounter(
                name="views", field="views", tenant="shop", owner="growth", max_stale=10
            ),
            CachedRow(
                name="by_id",
                key=["pk"],
                defer=["views"],
                tenant="shop",
                owner="catalog",
                max_stale=5,
            ),
            CachedRow(
                name="by_sku",
                key=["sku"],
                select_related=["category"],
                defer=["views"],
                tenant="shop",
                owner="catalog",
                max_stale=5,
                hit_rate_target=0.8,
            ),
            CachedList(
                name="in_category",
                key=["category"],
                condition=Q(active=True),
                order_by=["name"],
                limit=50,
                defer=["views"],
                tenant="shop",
                owner="catalog",
                max_stale=10,
                hit_rate_target=0.9,
            ),
            CachedList(
                name="featured",
                key=[],
                condition=Q(active=True, featured=True),
                order_by=["name"],
                limit=8,
                defer=["views"],
                tenant="shop",
                owner="marketing",
                max_stale=30,
                stale_if_error=True,
            ),
        ]

    def __str__(self) -> str:
        return self.name

    def clean(self) -> None:
        if self.category_id and self.category.shop_id != self.shop_id:
            raise ValidationError({"category": "This category belongs to another shop."})
        if self.pk and self.reviews.exclude(shop=self.shop_id).exists():
            raise ValidationError({"shop": "This product has reviews in another shop."})
        if self.attributes in (None, "", []):  # What a form makes of an emptied box.
            self.attributes = {}
        if not isinstance(self.attributes, dict):
            raise ValidationError({"attributes": 'Write names and values: {"Material": "Oak"}'})


class Review(models.Model):
    shop = models.ForeignKey(Shop, models.CASCADE, related_name="reviews")
    product = models.ForeignKey(Product, models.CASCADE, related_name="reviews")
    stars = models.PositiveSmallIntegerField(
        validators=[MinValueValidator(1), MaxValueValidator(5)]
    )
    text = models.TextField(max_length=2000)
    created_at = models.DateTimeField(auto_now_add=True)

    class Meta:
        cache_contracts = [
            CachedList(
                name="newest",
                key=["product"],
                order_by=["-id"],
                limit=3,
                tenant="shop",
                owner="community",
                max_stale=60,
                stale_if_error=True,
            ),
            CachedValue(
                name="rating",
                key=["product"],
                loader=lambda rows: rows.aggregate(average=Avg("stars"), count=Count("pk")),
                tenant="shop",
                owner="community",
                max_stale=60,
                stale_if_error=True,
            ),
        ]

    def __str__(self) -> str:
        return f"Review {self.pk}"

    def clean(self) -> None:
        if self.product_id and self.product.shop_id != self.shop_id:
            raise ValidationError("A review belongs to the shop that sells its product.")


class Coupon(models.Model):
    shop = models.ForeignKey(Shop, models.CASCADE, related_name="coupons")
    code = models.SlugField(max_length=32)
    percent_off = models.PositiveSmallIntegerField(validators=[MaxValueValidator(100)])
    active = models.BooleanField(default=True)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["shop", "code"], name="coupon_code")]
        # For showing an offer. Checkout rereads the coupon before it takes anything off.
        cache_contracts = [
            CachedRow(name="by_code", key=["code"], tenant="shop", owner="marketing", max_stale=5),
        ]

    def __str__(self) -> str:
        return self.code

    def save(self, **kwargs) -> None:
        self.code = self.code.upper()
        super().save(**kwargs)

    def clean(self) -> None:
        self.code = self.code.upper()  # Before the admin checks that it is unique.

    def apply(self, amount: Decimal) -> Decimal:
        return round(amount * (100 - self.percent_off) / 100, 2)


class Order(models.Model):
    class Status(models.TextChoices):
        PLACED = "placed"
        SHIPPED = "shipped"
        CANCELLED = "cancelled"

    shop = models.ForeignKey(Shop, models.CASCADE, related_name="orders")
    # Unguessable: whoever holds the link may see the order.
    reference = models.UUIDField(default=uuid.uuid4, unique=True, editable=False)
    email = models.EmailField()
    status = models.CharField(max_length=10, choices=Status, default=Status.PLACED)
    coupon = models.ForeignKey(Coupon, models.SET_NULL, null=True, blank=True)
    total = models.DecimalField(max_digits=14, decimal_places=2)
    placed_at = models.DateTimeField(auto_now_add=True)

    class Meta:
        cache_contracts = [
            CachedRow(
                name="by_reference",
                key=["reference"],
                tenant="shop",
                owner="fulfilment",
                max_stale=2,
                sensitive=True,
                approved_by="privacy team",
            ),
        ]

    def __str__(self) -> str:
        return f"Order {self.reference.hex[:8].upper()}"


class OrderLine(models.Model):
    order = models.ForeignKey(Order, models.CASCADE, related_name="lines")
    product = models.ForeignKey(Product, models.RESTRICT, related_name="+")
    quantity = models.PositiveIntegerField()
    unit_price = models.DecimalField(max_digits=10, decimal_places=2)

    class Meta:
        cache_contracts = [
            CachedList(
                name="of_order",
                key=["order"],
                order_by=["id"],
                limit=100,
                tenant="order__shop",
                owner="fulfilment",
                max_stale=5,
            ),
        ]

    def __str__(self) -> str:
        return f"Line {self.pk}"
