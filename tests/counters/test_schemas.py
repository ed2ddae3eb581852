"""A counter under each package that gives a tenant its own schema."""

import os
import subprocess
import sys
from uuid import uuid4

import pytest

from tests.harness import ROOT

PROGRAM = """
import sys, django
from django.conf import settings
from django.core.management import call_command
from django.db import connection, models

package, port, name = sys.argv[1:]
database = {"NAME": name, "USER": "postgres", "HOST": "127.0.0.1", "PORT": port}
engine = {"tenants": "tenants.postgresql_backend", "pgschemas": "pgschemas.postgresql"}[package]
settings.configure(
    SECRET_KEY="x",
    INSTALLED_APPS=["django.contrib.contenttypes", "django_cachecontract"],
    DATABASES={"default": {"ENGINE": f"django_{engine}", **database}},
)
django.setup()
from django_cachecontract import SHARED, BufferedCounter
from django_cachecontract.testing import fold_counters

class Post(models.Model):
    id = models.IntegerField(primary_key=True)
    views = models.IntegerField(default=0)

    class Meta:
        app_label = "blog"
        cache_contracts = [BufferedCounter(name="views", tenant=SHARED, owner="x", max_stale=60)]

def enter(schema):
    if package == "tenants":
        connection.set_schema(schema)
    else:
        from django_pgschemas.schema import Schema, activate
        activate(Schema.create(schema))

call_command("migrate", verbosity=0, skip_checks=True)
for amount, schema in enumerate(["north", "south"], 1):
    connection.cursor().execute(
        f"CREATE SCHEMA {schema}; CREATE TABLE {schema}.blog_post (id int PRIMARY KEY, views int)"
    )
    enter(schema)
    Post.objects.create(pk=1)
    Post.cached.views.add(1, amount)
for folder_is_in in ["public", "south"]:
    enter(folder_is_in)
    fold_counters()
    for schema in ["north", "south"]:
        enter(schema)
        Post.cached.views.add(1, 10)
        print(Post.objects.get().views, Post.cached.views.get(1))
"""


@pytest.mark.parametrize("package", ["tenants", "pgschemas"])
def test_each_add_is_folded_in_its_own_schema(postgres, package):
    with postgres.connect() as connection:
        connection.execute(f"CREATE DATABASE {(name := f'counted_{uuid4().hex}')}")
    printed = subprocess.check_output(
        [sys.executable, "-c", PROGRAM, package, str(postgres.port), name],
        cwd=ROOT,
        env={key: value for key, value in os.environ.items() if "DJANGO" not in key},
        text=True,
    )
    assert printed.splitlines() == ["1 11", "2 12", "11 21", "12 22"]
