"""Runs the small projects in projects/ with their own test runners, as their developers would."""

import os
import re
import shutil
import subprocess
import sys
from importlib.metadata import entry_points
from pathlib import Path
from uuid import uuid4

import pytest

from tests.adoption.examples import files_in
from tests.harness import ROOT

PROJECTS = Path(__file__).parent / "projects"
PLUGIN = "django_cachecontract.contrib.pytest_plugin"

DEVELOP = """

from shop.tests import Product, create, read
from django_cachecontract.testing import capture_reads
Product.objects.exists() or create("Development")
with capture_reads() as reads:
    print(read(), *reads[0].outcomes)
"""


class Project:
    def __init__(self, name, directory, database_url, redis_url=""):
        self.directory = directory
        shutil.copytree(PROJECTS / name, directory, dirs_exist_ok=True)
        shutil.copy(PROJECTS / "common_settings.py", directory)
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")}
        self.environment = inherited | {
            "DATABASE_URL": database_url,
            "REDIS_URL": redis_url,
            "DJANGO_SETTINGS_MODULE": "settings",
            "PYTHONPATH": os.pathsep.join([str(directory), str(ROOT)]),
        }

    def add_examples(self, page, *paths):
        for path, code in files_in(page).items():
            if not paths or path in paths:
                with open(self.directory / path, "a") as file:
                    file.write(code)

    def run(self, *arguments):
        done = subprocess.run(
            [sys.executable, "-m", *arguments],
            cwd=self.directory,
            env=self.environment,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=300,
        )
        assert done.returncode == 0, done.stdout
        return done.stdout

    def test(self, *options):
        """Returns how many tests passed."""
        return int(re.search(r"Ran (\d+) test", self.run("django", "test", *options))[1])

    def pytest(self, *options):
        # Installing the package loads the plugin. A bare checkout has to ask for it.
        installed = any(point.value == PLUGIN for point in entry_points(group="pytest11"))
        options += () if installed else ("-p", PLUGIN)
        output = self.run("pytest", "-o", "python_files=test*.py", *options)
        return int(re.search(r"(\d+) passed", output)[1])


@pytest.fixture
def postgres_url(postgres):
    name = f"project_{uuid4().hex}"
    with postgres.connect() as connection:
        connection.execute(f"CREATE DATABASE {name}")
    return postgres.url(name)


@pytest.mark.parametrize("vendor", ["sqlite", "postgres"])
def test_a_projects_tests_need_no_set_up(request, tmp_path, redis_server, vendor):
    url = f"sqlite:///{tmp_path}/development.sqlite3"
    url = url if vendor == "sqlite" else request.getfixturevalue("postgres_url")
    project = Project("plain", tmp_path, url, redis_server.url)
    project.add_examples("testing.md")
    project.run("django", "migrate", "--run-syncdb")

    def develop():
        return project.run("django", "shell", "--verbosity=0", "--command", DEVELOP).split()

    assert develop() == ["Development", "miss"]
    redis = redis_server.client()
    own_keys = set(redis.keys())

    assert project.test("--parallel=2", "--shuffle=1") == 33
    assert project.test("shop.restoring") == 5
    assert (
        project.pytest("-n", "2", "--no-migrations" if vendor == "sqlite" else "--migrations") == 35
    )

    assert develop() == ["Development", "redis"]
    left = set(redis.keys()) - own_keys
    assert left
    assert all(redis.ttl(key) != -1 for key in left)


def test_django_tenants(tmp_path, postgres_url, redis_server):
    project = Project("schemas", tmp_path, postgres_url, redis_server.url)
    project.add_examples("tenancy.md", "notes/models.py")
    project.run("django", "makemigrations", "customers", "notes")
    assert project.test() == 6


def test_scopes_sites_and_row_level_security(tmp_path, postgres_url):
    project = Project("recipes", tmp_path, postgres_url)
    project.add_examples("tenancy.md", "settings.py", "blog/scoping.py", "blog/policies.py")
    project.run("django", "makemigrations", "blog")
    assert project.test() == 4


def test_the_toolbar_panel(tmp_path):
    project = Project("plain", tmp_path, "sqlite://:memory:")
    shutil.copytree(PROJECTS / "toolbar", tmp_path, dirs_exist_ok=True)
    project.add_examples("tools.md", "settings.py")
    assert project.test("toolbar_tests") == 2


MORE_CONTRACTS = """
from django_cachecontract import CachedList, register

for n, key in enumerate([[], ["name"], ["name", "pk"]]):
    register(Product, CachedList(name=f"list{n}", key=key, tenant="shop", owner="x", max_stale=5))
"""


def test_a_whole_dump_loads_into_a_new_database(tmp_path):
    project = Project("plain", tmp_path, f"sqlite:///{tmp_path}/old.sqlite3")
    project.run("django", "migrate", "--run-syncdb")
    with open(tmp_path / "shop/models.py", "a") as models:
        models.write(MORE_CONTRACTS)
    project.run("django", "shell", "--command", DEVELOP)
    project.run("django", "dumpdata", "--output=all.json")

    project.environment["DATABASE_URL"] = f"sqlite:///{tmp_path}/new.sqlite3"
    project.run("django", "migrate", "--run-syncdb")
    project.run("django", "loaddata", "all.json")
    output = project.run("django", "shell", "--verbosity=0", "--command", DEVELOP)
    assert output.split() == ["Development", "miss"]


def test_declared_outside_writers_are_covered_under_test_case(tmp_path):
    assert Project("plain", tmp_path, "sqlite://:memory:").test("shop.outside") == 1
