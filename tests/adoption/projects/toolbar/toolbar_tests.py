import re

from asgiref.sync import async_to_sync
from debug_toolbar import urls
from django.http import HttpResponse
from django.test import TestCase
from django.urls import include, path
from shop.tests import create, read

from django_cachecontract.reads import events


def page(request):
    return HttpResponse(f"<body>{read()} {read()}</body>")


urlpatterns = [path("", page), path("__debug__/", include(urls))]


class Panel(TestCase):
    def check(self, get):
        create("Kettle")
        html = get("/").text
        self.assertIn("2 reads", html)
        self.assertEqual(events.listeners, [])
        name, value = re.search(r'data-(request|store)-id="(\w+)"', html).groups()
        query = {"panel_id": "CacheContractPanel", f"{name}_id": value}  # "store" in version 5.
        content = self.client.get("/__debug__/render_panel/", query).json()["content"]
        cells = re.findall("<td>(.*?)</td>", content)
        self.assertEqual(cells[:4], ["shop.Product.by_id", "catalog", "1 miss", "cold"])
        self.assertEqual(cells[9], "1 memo")
        self.assertGreater(float(cells[6]), 0)

    def test_wsgi(self):
        self.check(self.client.get)

    def test_asgi(self):
        self.check(async_to_sync(self.async_client.get))
