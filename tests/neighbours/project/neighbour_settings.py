import json
import os

SECRET_KEY = "for tests"
DATABASES = {"default": json.loads(os.environ["NEIGHBOURS_DATABASE"])}
DEFAULT_AUTO_FIELD = "django.db.models.AutoField"
INSTALLED_APPS = [
    "modeltranslation",
    "django.contrib.contenttypes",
    "django.contrib.auth",
    "django_cachecontract",
    *("concurrency", "djmoney", "mptt", "parler", "polymorphic", "simple_history"),
    "zoo",
]
MIGRATION_MODULES = {"auth": None, "contenttypes": None}
MIDDLEWARE = ["django_cachecontract.middleware.CacheContractMiddleware"]
LANGUAGE_CODE, LANGUAGES = "en", [("en", "English"), ("de", "German")]
PARLER_ENABLE_CACHING = False
CACHECONTRACT = {
    "TENANT_MODEL": "zoo.Keeper",
    "DEFAULTS": {"owner": "tests", "max_stale": 30},
    "QUERIES": {"zoo.*": {}},
}
