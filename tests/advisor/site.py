"""Views in plain ORM code, and seeded traffic for them."""

import random
import secrets

from django.contrib.auth.models import User
from django.http import HttpResponse
from django.template import Context, Template
from django.test import Client
from django.urls import path

from tests.app.models.library import Novel, Search, Visit, Writer

SECRET_TITLE = "a title that must not be stored"


def novel(request, pk):
    found = Novel.objects.get(pk=pk)
    Search.objects.filter(text=secrets.token_hex()).exists()
    Novel.objects.filter(title=SECRET_TITLE).exists()
    return HttpResponse(f"{found.title} {Visit.objects.count()} {User.objects.count()}")


def shelf(request, shop):
    names = []
    for each in Novel.objects.filter(shop=shop).order_by("pk")[:8]:
        names.append(each.writer.name)  # The loop.
    return HttpResponse(names)


def writers(request):
    page = Template("{% for w in writers %}\n{{ w.novels.all|length }}{% endfor %}")
    return HttpResponse(page.render(Context({"writers": Writer.objects.order_by("pk")[:6]})))


def edit(request, pk):
    Visit.objects.create()
    if request.POST:
        Novel.objects.filter(pk=pk).update(title=request.POST["title"])
    return HttpResponse()


urlpatterns = [
    path("novel/<int:pk>", novel, name="novel"),
    path("shelf/<int:shop>", shelf, name="shelf"),
    path("writers", writers, name="writers"),
    path("edit/<int:pk>", edit, name="edit"),
]


def browse(novels, shops, count, seed, edits=0.1):
    client, rng = Client(), random.Random(seed)
    for _ in range(count):
        pk = novels[int(len(novels) * rng.random() ** 3)]
        assert client.get(f"/novel/{pk}").status_code == 200
        client.get(f"/shelf/{rng.choice(shops)}")
        client.post(f"/edit/{pk}", {"title": rng.random()} if rng.random() < edits else {})
    client.get("/writers")
