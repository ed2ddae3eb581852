from django.http import HttpResponse
from django.urls import path
from shop.models import Product


def find_shop(request):
    return request.GET.get("shop")


def name(request, pk):
    return HttpResponse(Product.cached.by_id.get(pk).name)


urlpatterns = [path("<int:pk>/", name)]
