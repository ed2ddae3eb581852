from django.urls import path

from testproject.search import views

app_name = "search"

urlpatterns = [
    path("search/", views.results, name="results"),
    path("reviews/", views.reviews, name="reviews"),
]
