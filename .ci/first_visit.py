"""Run by install-check, in the shell of a site that has just followed the README."""

import doctest
import re
from importlib.metadata import entry_points
from importlib.resources import files

from django.contrib.auth.models import User
from django.contrib.staticfiles import finders
from django.test import Client
from shop.models import Product

from django_cachecontract import tenant
from django_cachecontract.testing import assert_hits

session = doctest.testfile("session.txt", module_relative=False)
assert session.attempted and not session.failed, session

product = Product.objects.get()
with tenant(product.shop_id), assert_hits(1):
    Product.cached.by_id.get(product.pk)

# What isn't Python must be in the package too.
assert files("django_cachecontract").joinpath("backends/redis/ledger.lua").is_file()
assert files("django_cachecontract").joinpath("py.typed").is_file()
assert entry_points(group="pytest11", name="cachecontract")

client = Client(headers={"Host": "localhost"})
client.force_login(User.objects.create_superuser("admin"))
pages = set(re.findall(r'href="(/admin/cachecontract/[^"]*)"', client.get("/admin/").text))
html = ""
for page in pages:
    response = client.get(page, follow=True)
    assert response.status_code == 200, page
    html += response.text
assert "shop.Product.by_id" in html, pages
for path in re.findall(r'"/static/([^"]+)"', html):
    assert finders.find(path), path
