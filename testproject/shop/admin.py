from django.contrib import admin
from django.db.models import F
from django.db.models.functions import Greatest

from testproject.shop.forms import ProductForm
from testproject.shop.models import Category, Coupon, Order, OrderLine, Product, Review, Shop


@admin.register(Shop)
class ShopAdmin(admin.ModelAdmin):
    list_display = ["name", "slug", "tagline"]
    prepopulated_fields = {"slug": ["name"]}


@admin.register(Category)
class CategoryAdmin(admin.ModelAdmin):
    list_display = ["name", "shop"]
    list_filter = ["shop"]
    prepopulated_fields = {"slug": ["name"]}


@admin.register(Product)
class ProductAdmin(admin.ModelAdmin):
    list_display = ["name", "sku", "shop", "category", "price", "stock", "active", "views"]
    list_editable = ["price", "stock", "active"]
    list_filter = ["shop", "active", "featured"]
    search_fields = ["name", "sku"]
    form = ProductForm

    def get_changelist_form(self, request, **kwargs):
        return super().get_changelist_form(request, form=ProductForm, **kwargs)

    def save_model(self, request, product, form, change):
        """Save only what was edited, since visitors go on buying while the form is open."""
        if not change:
            return product.save()
        if "stock" in form.changed_data and (shown := form.stock_shown()) is not None:
            product.stock = Greatest(F("stock") + product.stock, shown) - shown
        product.save(update_fields=[*form.changed_data, "updated_at"])
        product.refresh_from_db()


@admin.register(Review)
class ReviewAdmin(admin.ModelAdmin):
    list_display = ["product", "stars", "text", "created_at"]
    list_filter = ["shop", "stars"]
    raw_id_fields = ["product"]


@admin.register(Coupon)
class CouponAdmin(admin.ModelAdmin):
    list_display = ["code", "shop", "percent_off", "active"]


class OrderLineInline(admin.TabularInline):
    model = OrderLine
    raw_id_fields = ["product"]
    extra = 0


@admin.register(Order)
class OrderAdmin(admin.ModelAdmin):
    list_display = ["__str__", "shop", "status", "total", "placed_at"]
    list_filter = ["shop", "status"]
    inlines = [OrderLineInline]
