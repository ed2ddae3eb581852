"""The examples of counters.md and events.md, each in a new project."""

import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.harness import ROOT

SETTINGS = """
SECRET_KEY = "x"
INSTALLED_APPS = ["django_cachecontract", "shop"]
MIDDLEWARE = ["django_cachecontract.middleware.CacheContractMiddleware"]
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "db.sqlite3"}}
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
"""
NO_CONTRACT = """
from django.db import models

class Product(models.Model):
    name = models.CharField(max_length=50)
"""


class Project:
    def __init__(self, directory, page, more):
        self.directory, self.text = directory, (ROOT / "docs" / page).read_text()
        files = re.findall(r"```python\n# (\S+\.py)\n(.*?)```", self.text, re.DOTALL)
        assert len(files) == self.text.count("```python")
        (directory / "shop").mkdir()
        for name, source in [("shop/__init__.py", ""), ("settings.py", SETTINGS), *more, *files]:
            with (directory / name).open("a") as file:
                file.write(source)
        self.manage("migrate", "--run-syncdb")

    def manage(self, *arguments):
        given = {"DJANGO_SETTINGS_MODULE": "settings", "PYTHONPATH": str(ROOT), "no_proxy": "*"}
        done = subprocess.run(
            [sys.executable, "-m", "django", *arguments],
            cwd=self.directory,
            env=os.environ | given,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout + done.stderr

    def shell(self, source):
        return self.manage("shell", "--no-imports", "-c", source)


@pytest.fixture
def webhook():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.posted += json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(204)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.posted = []
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def test_the_subscribers_in_a_project_with_no_contract(tmp_path, redis_server, webhook):
    addresses = (
        f"EVENTS_REDIS_URL = {redis_server.url!r}\n"
        f"EVENTS_WEBHOOK_URL = 'http://127.0.0.1:{webhook.server_port}/'\n"
    )
    more = [("settings.py", addresses), ("shop/models.py", NO_CONTRACT)]
    project = Project(tmp_path, "events.md", more)
    project.shell(
        "from shop.models import Product; from django.core.management import call_command\n"
        "call_command('cachecontract', 'publish'); Product.objects.create(pk=7, name='Kettle')"
    )
    assert "Delivered 3 events" in project.manage("cachecontract", "publish")
    streamed = [
        json.loads(each[b"event"]) for _, each in redis_server.client().xrange("shop-events")
    ]
    assert [event["data"]["pks"] for event in streamed] == [None, [7]]
    assert webhook.posted[1:] == streamed[1:]
    assert "Ran 1 test" in project.manage("test")


def test_the_counter(tmp_path):
    project = Project(tmp_path, "counters.md", [])
    [session] = re.findall(r"```pycon\n(.*?)```", project.text, re.DOTALL)
    (tmp_path / "session.txt").write_text(session)
    project.shell(
        "import doctest; found = doctest.testfile('session.txt', module_relative=False)\n"
        "assert found.attempted and not found.failed"
    )
