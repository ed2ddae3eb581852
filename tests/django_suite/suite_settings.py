import json
import os
import sys

import django
import pymysql

pymysql.install_as_MySQLdb()

# Django's runtests.py replaces INSTALLED_APPS with this list and the tests' own apps.
sys.modules["__main__"].ALWAYS_INSTALLED_APPS.append("django_cachecontract")

_given = json.loads(os.environ["CACHECONTRACT_SUITE"])
DATABASES = _given["databases"]
CACHES_QUERIES = _given["queries"]
CACHECONTRACT = {
    "DEFAULTS": {"owner": "tests", "max_stale": 60, "approved_by": "tests"},
    "QUERIES": {"*": {"approved_by": "tests"}} if CACHES_QUERIES else {},
}
TEST_RUNNER = "suite_runner.Runner"
SECRET_KEY = "django_tests_secret_key"
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
USE_TZ = False
if django.VERSION < (6, 0):
    DEFAULT_AUTO_FIELD = "django.db.models.AutoField"
