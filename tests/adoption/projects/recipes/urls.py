from blog.models import Post
from django.http import HttpResponse
from django.urls import path

from django_cachecontract.shortcuts import get_or_404


def post(request, slug):
    return HttpResponse(get_or_404(Post.cached.by_slug, slug).text)


urlpatterns = [path("<slug>/", post)]
