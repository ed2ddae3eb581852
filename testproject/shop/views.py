"""No view filters by shop: the middleware gives each cached read the request's tenant."""

from functools import wraps
from uuid import uuid4

from django.core.exceptions import ValidationError
from django.http import Http404
from django.shortcuts import redirect, render
from django.views.decorators.http import require_POST

from django_cachecontract.http import edge_cache
from django_cachecontract.shortcuts import get_or_404
from testproject.shop import checkout, tenancy
from testproject.shop.forms import CheckoutForm, ReviewForm
from testproject.shop.models import Category, Order, OrderLine, Product, Review, Shop


def shop_view(view):
    """Answer 404 when the shop does not exist."""

    @wraps(view)
    def wrapper(request, shop, **kwargs):
        if tenancy.from_request(request) is None:
            raise Http404("No such shop.")
        return view(request, **kwargs)

    return wrapper


@edge_cache(tenant_in="path")
def directory(request):
    return render(request, "shop/directory.html", {"shops": Shop.cached.directory.get()})


@edge_cache(tenant_in="path")
@shop_view
def home(request):
    return _page(request, "home")


@edge_cache(tenant_in="path")
@shop_view
def category(request, slug):
    category = get_or_404(Category.cached.by_slug, slug)
    return _page(request, "category", category=category)


# Private: its forms hold a CSRF token.
@shop_view
def product(request, sku):
    product = _on_sale(sku)
    Product.cached.views.add(product.pk)
    return _product_page(request, product)


@require_POST
@shop_view
def buy(request, sku):
    product = _on_sale(sku)
    form = CheckoutForm(request.POST)
    if form.is_valid():
        try:
            order = checkout.place_order(product.pk, **form.cleaned_data)
        except ValidationError as error:
            form.add_error(None, error)
        else:
            return redirect("shop:order", request.shop.slug, order.reference)
    return _product_page(request, product, rejected=form)


@require_POST
@shop_view
def review(request, sku):
    product = _on_sale(sku)
    form = ReviewForm(request.POST, instance=Review(shop=request.shop, product=product))
    if not form.is_valid():
        return _product_page(request, product, rejected=form)
    form.save()
    return redirect("shop:product", request.shop.slug, sku)


@shop_view
def order(request, reference):
    order = get_or_404(Order.cached.by_reference, reference)
    lines = OrderLine.cached.of_order.get(order)
    products = Product.cached.by_id.get_many([line.product_id for line in lines])
    lines = [(line, products.get(line.product_id)) for line in lines]
    return _page(request, "order", order=order, lines=lines)


def _on_sale(sku):
    product = get_or_404(Product.cached.by_sku, sku)
    if not product.active:
        raise Http404("No longer sold.")
    return product


def _product_page(request, product, rejected=None):
    return _page(
        request,
        "product",
        status=400 if rejected else 200,
        rejected=rejected,
        attempt=uuid4(),
        product=product,
        coupon=checkout.find_coupon(request.GET.get("coupon", "")),
    )


def _page(request, template, status=200, **context):
    context |= {"shop": request.shop}
    return render(request, f"shop/{template}.html", context, status=status)
