"""The shop's settings plus the test app, cut off from whatever the environment points at."""

import pymysql

from testproject.settings import *  # noqa: F403
from testproject.settings import INSTALLED_APPS
from tests.harness.inheritance import inherited_settings

# Django's own driver, mysqlclient, needs C headers to install.
pymysql.install_as_MySQLdb()

# The demo's subscriber, cached queries and check_every would change what every other test sees.
INSTALLED_APPS = [*(app for app in INSTALLED_APPS if app != "testproject.search"), "tests.app"]
CACHECONTRACT = {"TENANT_RESOLVER": "testproject.shop.tenancy.from_request"}
ALLOWED_HOSTS = ["*"]
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]

# What pytest-django's `db` fixture gets. The `stack` fixture replaces these.
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}}
CACHES = {"default": {"BACKEND": "django.core.cache.backends.locmem.LocMemCache"}}
CELERY_BROKER_URL = "memory://"

globals().update(inherited_settings())
