from django.urls import include, path

from testproject.shop import views

app_name = "shop"

shop_patterns = [
    path("", views.home, name="home"),
    path("categories/<slug:slug>/", views.category, name="category"),
    path("products/<slug:sku>/", views.product, name="product"),
    path("products/<slug:sku>/buy/", views.buy, name="buy"),
    path("products/<slug:sku>/review/", views.review, name="review"),
    path("orders/<uuid:reference>/", views.order, name="order"),
]

urlpatterns = [
    path("", views.directory, name="directory"),
    path("shops/<slug:shop>/", include(shop_patterns)),
]
