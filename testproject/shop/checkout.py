"""Pages may show a price that is seconds old. Charging one is another matter."""

from decimal import Decimal
from uuid import UUID

from django.core.exceptions import ValidationError
from django.db import IntegrityError, transaction
from django.db.models import F
from django.utils.crypto import salted_hmac

from django_cachecontract import InvalidKey, bypass
from testproject.shop.models import Coupon, Order, OrderLine, Product


def find_coupon(code: str) -> Coupon | None:
    code = code.strip().upper()
    if not code:
        return None
    try:
        coupon = Coupon.cached.by_code.get(code)
    except (Coupon.DoesNotExist, InvalidKey):
        return None
    return coupon if coupon.active else None


def place_order(product_id: int, *, attempt: UUID, **details) -> Order:
    """The same form, sent again by a double click, gets the order that it placed before."""
    signed = salted_hmac("order", repr((attempt, product_id, details)), algorithm="sha256")
    # MariaDB refuses some values whose version and variant no UUID has.
    reference = UUID(bytes=signed.digest()[:16], version=4)
    try:
        return _place_new_order(reference, product_id, **details)
    except (IntegrityError, ValidationError):  # The first click may have taken the last one.
        if placed := Order.objects.filter(reference=reference).first():
            return placed
        raise


@transaction.atomic
def _place_new_order(
    reference: UUID,
    product_id: int,
    *,
    quantity: int,
    price_shown: Decimal,
    email: str,
    coupon_code: str = "",
) -> Order:
    with bypass():
        product = Product.cached.by_id.get(product_id)
        coupon = find_coupon(coupon_code)

    if coupon_code and coupon is None:
        raise ValidationError("That coupon is not valid.")
    if product.price != price_shown:
        raise ValidationError(f"The price has changed to ${product.price}. Nothing was ordered.")
    # The update checks the stock again, since another order may have come in after the read.
    available = Product.objects.filter(pk=product.pk, active=True, stock__gte=quantity)
    if product.stock < quantity or not available.update(stock=F("stock") - quantity):
        raise ValidationError("There are not that many in stock.")

    total = product.price * quantity
    order = Order.objects.create(
        shop_id=product.shop_id,
        reference=reference,
        email=email,
        coupon=coupon,
        total=coupon.apply(total) if coupon else total,
    )
    OrderLine.objects.create(
        order=order, product=product, quantity=quantity, unit_price=product.price
    )
    return order
