"""The shop's settings plus the test app, cut off from whatever the environment points at."""

import pymysql

from testproject.settings import *  # noqa: F403
from testproject.settings import INSTALLED_APPS
from tests.harness.inheritance import inherited_settings

# Django's own driver, mysqlclient, needs C headers to install.
pymysql.install_as_MySQLdb()

INSTALLED_APPS = [*INSTALLED_APPS, "tests.app"]
ALLOWED_HOSTS = ["*"]
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]

# What pytest-django's `db` fixture gets. The `stack` fixture replaces these.
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}}
CACHES = {"default": {"BACKEND": "django.core.cache.backends.locmem.LocMemCache"}}
CELERY_BROKER_URL = "memory://"

globals().update(inherited_settings())
