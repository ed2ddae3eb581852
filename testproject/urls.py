from django.apps import apps
from django.contrib import admin
from django.urls import include, path

urlpatterns = [
    path("admin/", admin.site.urls),
    path("", include("testproject.shop.urls")),
]
if apps.is_installed("testproject.search"):
    urlpatterns.append(path("shops/<slug:shop>/", include("testproject.search.urls")))
