"""The demo command, run as the README says, and the shop that it serves."""

import os
import re
import socket
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from decimal import Decimal
from urllib.parse import urlencode
from urllib.request import HTTPCookieProcessor, ProxyHandler, build_opener
from uuid import uuid4

import pytest
from django.contrib.auth.models import User
from django.test import Client

from django_cachecontract import tenant
from testproject.shop.models import Category, Order, Product, Review
from tests.harness import ROOT, Server, loads, wait_until
from tests.harness.factories import CouponFactory, ProductFactory, ReviewFactory, ShopFactory

DEMO = [sys.executable, ROOT / "manage.py", "demo", "--pages", "300"]


def environment(**variables):
    return {"PATH": os.environ["PATH"], **variables}


def run_demo(*arguments, **variables):
    return subprocess.run(
        [*DEMO, *arguments], env=environment(**variables), capture_output=True, text=True
    )


def check_report(done):
    assert done.returncode == 0, done.stderr
    assert "300/300" in done.stderr
    assert [line for line in done.stderr.splitlines() if line and "Playing" not in line] == []

    def figures(pattern):
        return [float(n.replace(",", "")) for n in re.search(pattern, done.stdout).groups()]

    rate, reads = figures(r"Hit rate +(\S+)% of (\S+) reads")
    saved, uncached = figures(r"Queries saved +(\S+) of (\S+)")
    loaded, bookkeeping = figures(r"ran (\S+) loads and (\S+) bookkeeping")
    assert 50 < rate < 100
    # A fragment is a read that is no query: its hit spares several, and its miss loads nothing.
    assert 0 < loaded <= reads * (100 - rate) / 100 + 2 < uncached
    assert saved == uncached - loaded - bookkeeping
    assert re.search(r"Speed-up +\d+\.\d+x", done.stdout)
    assert bookkeeping > 0
    return figures(r"counted (\S+) product views")[0]


class ServedDemo(Server):
    ready_line = "Press Ctrl-C"

    def prepare(self):
        self.popen_options["env"] = environment(DATABASE_URL=f"sqlite:///{self.directory}/db")

    def command(self):
        return [*DEMO, "--pages", 25, "--port", self.port]

    def printed(self, label):
        return re.search(rf"^{label} +(\S+)$", self.log, re.MULTILINE)[1]


def test_the_demo_needs_no_server_and_runs_twice(tmp_path):
    views, url = 0, f"sqlite:///{tmp_path}/db"
    for _ in range(2):
        done = run_demo("--no-serve", DATABASE_URL=url)
        views += check_report(done)
        assert "SQLite, in embedded mode" in done.stdout
    drain = [*DEMO[:2], "cachecontract", "drain"]
    subprocess.run(drain, env=environment(DATABASE_URL=url), check=True)
    with closing(sqlite3.connect(tmp_path / "db")) as database:
        [(stored,)] = database.execute("SELECT SUM(views) FROM shop_product")
    assert 0 < 2 * views <= stored <= 2 * (views + 25)  # Each run warms up with 25 pages.


def test_the_demo_runs_on_postgresql_and_redis(postgres, redis_server):
    with postgres.connect() as connection:
        connection.execute("CREATE DATABASE demo")
    done = run_demo("--no-serve", DATABASE_URL=postgres.url("demo"), REDIS_URL=redis_server.url)
    check_report(done)
    assert "PostgreSQL, with Redis" in done.stdout
    assert redis_server.client().dbsize() > 0


def test_the_served_demo_opens_its_admin_to_the_printed_password():
    browser = build_opener(ProxyHandler({}), HTTPCookieProcessor())

    def visit(url, form=None):
        with browser.open(url, form and urlencode(form).encode()) as response:
            return response.read().decode()

    with ServedDemo() as demo:
        site, admin, password = map(demo.printed, ["Shops", "Admin", "Password"])
        assert "Copper Kettle" in visit(site)
        assert "body" in visit(f"{site}static/admin/css/base.css")
        form = {
            "csrfmiddlewaretoken": re.search(r'token" value="(\w+)"', visit(admin))[1],
            "username": demo.printed("Username"),
            "password": password,
        }
        index = visit(f"{admin}login/?next=/admin/", form)
        assert "/admin/shop/product/" in index

        search = f"{site}shops/copper-kettle/search/?q="
        assert "Copper kettle" in visit(f"{search}KETTLE+copper")
        assert "Nothing here yet" in visit(f"{search}samovar")
        assert "Page 1 of" in visit(f"{site}shops/north-trail/reviews/")
        rename = "Product.objects.filter(name='Copper kettle').update(name='Samovar')"
        shell = [*DEMO[:2], "shell", "--command", rename]
        subprocess.run(shell, env=demo.popen_options["env"], check=True, capture_output=True)
        wait_until(lambda: "Samovar" in visit(f"{search}samovar"))

        demo.stop()
        demo.start()
        assert demo.printed("Password") != password


def test_the_demo_names_what_stops_it(tmp_path):
    done = run_demo(DATABASE_URL=f"sqlite:///{tmp_path}/absent/db")
    assert (done.returncode, "Check DATABASE_URL" in done.stderr) == (1, True)

    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        done = run_demo("--pages", "1", "--port", port, DATABASE_URL=f"sqlite:///{tmp_path}/db")
    assert (done.returncode, f"Cannot serve on 127.0.0.1:{port}" in done.stderr) == (1, True)


def page(product):
    return f"/shops/{product.shop.slug}/products/{product.sku}/"


def buy(client, product, **form):
    defaults = {"quantity": 2, "price_shown": product.price, "email": "visitor@example.com"}
    return client.post(
        f"{page(product)}buy/", {"attempt": uuid4(), **defaults, **form}, follow=True
    )


def test_a_warm_page_loads_nothing_and_shows_only_its_own_shop(stack, client):
    kettle, tent = (ProductFactory(sku="SAME", name=name) for name in ["Kettle", "Tent"])
    for product in [kettle, tent]:
        client.get(page(product))
    with loads() as seen:
        pages = [client.get(page(product)).text for product in [kettle, tent]]
    assert seen == []
    assert [("Kettle" in text, "Tent" in text) for text in pages] == [(True, False), (False, True)]

    client.post(f"{page(kettle)}review/", {"stars": 5, "text": "<b>Whistles</b>"})
    assert "&lt;b&gt;Whistles" in client.get(page(kettle)).text


def test_text_that_no_key_can_hold_is_not_a_crash(db, client):
    product, endless = ProductFactory(), "a" * 5000
    shop = f"/shops/{product.shop.slug}"
    for path in ("/shops", f"{shop}/products", f"{shop}/categories"):
        assert client.get(f"{path}/{endless}/").status_code == 404
    for coupon in (endless, "\0"):
        assert client.get(page(product), {"coupon": coupon}).status_code == 200


def test_an_order_is_charged_and_shown_in_its_own_shop_only(stack, client):
    product, elsewhere = ProductFactory(), ProductFactory()
    CouponFactory(shop=product.shop, code="TEN")

    response = buy(client, product, coupon_code=" ten ")

    order = Order.objects.get()
    assert order.total == Decimal("18.00")
    assert "$18.00" in response.text
    assert "3 in stock" in client.get(page(product)).text
    assert client.get(f"/shops/{elsewhere.shop.slug}/orders/{order.reference}/").status_code == 404
    assert client.get(f"/shops/absent/orders/{order.reference}/").status_code == 404
    assert "not valid" in buy(client, elsewhere, coupon_code="TEN").text


@pytest.mark.stacks("sqlite-embedded")
def test_no_cache_may_keep_an_order_page(stack, client):
    assert "no-store" in buy(client, ProductFactory())["Cache-Control"]


@pytest.mark.stacks("sqlite-embedded", "postgres-redis")
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("shop_product SET price = 12", "price has changed to $12.00"),
        ("shop_product SET stock = 1", "not that many in stock"),
        ("shop_coupon SET active = false", "coupon is not valid"),
    ],
)
def test_checkout_rereads_what_the_cache_cannot_know(stack, client, change, message):
    product = ProductFactory()
    CouponFactory(shop=product.shop, code="TEN")
    with tenant(product.shop):
        Product.cached.by_id.get(product.pk)
    client.get(page(product), {"coupon": "TEN"})

    stack.raw_connection().execute(f"UPDATE {change}")

    shown = client.get(page(product), {"coupon": "TEN"}).text
    assert all(old in shown for old in ["$10.00", "5 in stock", "10% off"])
    assert message in buy(client, product, coupon_code="TEN").text
    assert not Order.objects.exists()


@pytest.mark.stacks("postgres-redis")
@pytest.mark.parametrize("stock", [2, 5])
def test_a_double_click_places_one_order(stack, stock):
    product, attempt = ProductFactory(stock=stock), uuid4()
    with ThreadPoolExecutor() as pool:
        pages = list(pool.map(lambda _: buy(Client(), product, attempt=attempt).text, range(3)))
    assert all(str(Order.objects.get()) in text for text in pages)
    assert Product.objects.get().stock == stock - 2


@pytest.fixture
def keeper(stack, client):
    client.force_login(User.objects.create_superuser("keeper"))
    return client


def open_form(client, url):
    """What a browser would send back, untouched."""
    context = client.get(url).context
    formset = context["cl"].formset if "cl" in context else None
    data = {"_save": "Save"}
    for form in [formset.management_form, *formset] if formset else [context["adminform"].form]:
        for field in form:
            if field.value() is not False:
                data[field.html_name] = field.value()
            if field.field.show_hidden_initial:
                data[field.html_initial_name] = field.value()
    return {name: "" if value is None else value for name, value in data.items()}


@pytest.mark.stacks("sqlite-embedded")
@pytest.mark.parametrize("prefix", ["", "form-0-"])
@pytest.mark.parametrize(("edit", "stock"), [({"price": 11}, 3), ({"stock": 15}, 13)])
def test_saving_a_product_keeps_the_purchases_made_meanwhile(keeper, prefix, edit, stock):
    product = ProductFactory(stock=5)
    url = "/admin/shop/product/" + ("" if prefix else f"{product.pk}/change/")
    form = open_form(keeper, url)
    buy(Client(), product)
    assert keeper.post(url, form | {prefix + k: v for k, v in edit.items()}).status_code == 302
    assert Product.objects.values_list("stock", "price").get() == (stock, edit.get("price", 10))


@pytest.mark.stacks("sqlite-embedded")
def test_attributes_may_be_emptied_but_must_be_names_and_values(keeper):
    url = f"/admin/shop/product/{ProductFactory(attributes={'a': 'b'}).pk}/change/"
    form = open_form(keeper, url)
    assert "Write names and values" in keeper.post(url, form | {"attributes": "[1]"}).text
    assert keeper.post(url, form | {"attributes": ""}).status_code == 302
    assert Product.objects.get().attributes == {}


@pytest.mark.stacks("sqlite-embedded")
def test_nothing_moves_to_a_shop_that_isnt_its_products(keeper):
    review, other = ReviewFactory(), ShopFactory()
    for url in (f"review/{review.pk}", f"category/{review.product.category_id}"):
        url = f"/admin/shop/{url}/change/"
        assert keeper.post(url, open_form(keeper, url) | {"shop": other.pk}).context["errors"]
    assert Review.objects.get().shop == Category.objects.get().shop == review.product.shop
