"""Whole requests under real servers, and the middleware alone."""

import asyncio
import json
import os
import socket
import subprocess
import sys
from collections import Counter
from contextlib import closing, contextmanager
from http.client import HTTPConnection

from django.conf import settings
from django.db import connection
from django.http import HttpResponse
from django.test import RequestFactory
from django.test.utils import CaptureQueriesContext
from django.utils.module_loading import import_string

from ..store import data
from ..store.web import summary
from .bench import client, served_from, warm
from .checks import require

ARGUMENTS = {
    "gunicorn": "--bind=fd://{fd} --no-control-socket django.core.wsgi:get_wsgi_application()",
    "uvicorn": (
        "--fd={fd} --lifespan=off --timeout-keep-alive=600"
        " --factory django.core.asgi:get_asgi_application"
    ),
}


@contextmanager
def serving(server):
    """Run `server` with one worker, and yield a function that gets a page of JSON from it."""

    def get(path):
        browser.request("GET", path)
        response = browser.getresponse()
        require(response.status == 200, f"{server} answered {path} with {response.status}.")
        return json.loads(response.read())

    with socket.create_server(("127.0.0.1", 0)) as listener:
        # Given a descriptor, uvicorn can't tell that it is TCP, and leaves this off.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        browser = HTTPConnection(*listener.getsockname(), timeout=60)
        arguments = ARGUMENTS[server].format(fd=listener.fileno()).split()
        process = subprocess.Popen(
            [sys.executable, "-m", server, "--log-level=warning", *arguments],
            cwd=settings.BASE_DIR,
            env=os.environ | {"BENCHMARK_SERVER": server},
            pass_fds=[listener.fileno()],
        )
    with process, closing(browser):
        try:
            yield get
        finally:
            process.terminate()


def pages(bench, server, view):
    products = bench.popular_products()
    stored = data.stored()
    warm(client.product, products)

    def page(shop, pks):
        return get(f"/{view}/{shop}/?ids={','.join(map(str, pks))}")

    with serving(server) as get:
        for shop, pks in 2 * list(products.items()):
            page(shop, pks)
        while True:
            with served_from("process", lambda: Counter(get("/tiers/"))):
                while bench.running():
                    shop, pks = bench.draw(products, 20)
                    with bench.clock:
                        answer = page(shop, pks)
                    require(answer == summary(stored[pk] for pk in pks), f"Wrong page: {answer}")
            yield bench.clock.lap()


def gunicorn(bench):
    yield from pages(bench, "gunicorn", "sync")


def uvicorn(bench):
    yield from pages(bench, "uvicorn", "async")


def idle_middleware(bench):
    """Yield the middleware's time around an empty view, sync and async, and its I/O."""
    middleware = import_string(settings.MIDDLEWARE[0])
    request, response = RequestFactory().get("/"), HttpResponse()
    headers = dict(response.headers)
    calls = bench.size(1000)

    async def async_view(request):
        return response

    handle, ahandle = middleware(lambda request: response), middleware(async_view)

    async def play_async():
        with bench.clock:
            for _ in range(calls):
                await ahandle(request)

    def redis_commands():
        return client.redis.info("stats")["total_commands_processed"]

    while True:
        handle(request)  # Renews the watermark, if it has aged since the last round.
        before = redis_commands() + 1  # Asking is a command too.
        with CaptureQueriesContext(connection) as queries, bench.clock:
            for _ in range(calls):
                answer = handle(request)
        sync_time = bench.clock.lap(calls)
        asyncio.run(play_async())
        require(answer is response and dict(answer.headers) == headers, "The response changed.")
        yield sync_time, bench.clock.lap(calls), len(queries) + redis_commands() - before
