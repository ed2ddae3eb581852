"""The examples of docs/queries.md run in a new project."""

import os
import subprocess
import sys

from tests.adoption.examples import files_in
from tests.harness import ROOT

OTHER_MODELS = """
class Product(models.Model):
    shop = models.ForeignKey(Shop, models.CASCADE)

class Order(models.Model):
    shop = models.ForeignKey(Shop, models.CASCADE)
"""
SETTINGS = """
SECRET_KEY = "for a test"
INSTALLED_APPS = [
    "django.contrib.auth", "django.contrib.contenttypes", "django_cachecontract", "shop"
]
MIDDLEWARE = ["django_cachecontract.middleware.CacheContractMiddleware"]
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "db.sqlite3"}}
"""
SESSION = """
import time, django
from django.core.management import call_command
django.setup()
call_command("migrate", run_syncdb=True, verbosity=0, skip_checks=False)
from django_cachecontract.testing import capture_reads
from shop.models import Review, Shop
from shop.reports import praise

shop = Shop.objects.create(name="North")
deadline = time.monotonic() + 30
with capture_reads(Review) as reads:
    while not any("process" in read.outcomes for read in reads):
        assert praise(shop) == 0 and time.monotonic() < deadline
        time.sleep(0.05)
Review.objects.create(shop=shop, stars=5)
assert praise(shop) == 1
"""


def test_the_examples(tmp_path):
    files = files_in("queries.md")
    files["shop/models.py"] += OTHER_MODELS
    files["mysite/settings.py"] += SETTINGS
    for name, code in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(code)
    given = {"PYTHONPATH": str(ROOT), "DJANGO_SETTINGS_MODULE": "mysite.settings"}
    done = subprocess.run(
        [sys.executable, "-c", SESSION],
        cwd=tmp_path,
        env=os.environ | given,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
