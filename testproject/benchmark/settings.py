"""Django settings of a worker. The environment names its system and its servers."""

import os
from pathlib import Path

import dj_database_url

from .systems import BEFORE, SYSTEMS, TTL

BASE_DIR = Path(__file__).parents[2]
SYSTEM = SYSTEMS[os.environ["BENCHMARK_SYSTEM"].removesuffix(BEFORE)]
REDIS_URL = os.environ["BENCHMARK_REDIS_URL"]
EXTRA_MODELS = int(os.environ.get("BENCHMARK_EXTRA_MODELS", 0))

SECRET_KEY = os.environ["BENCHMARK_SECRET_KEY"]
ALLOWED_HOSTS = ["127.0.0.1"]
ROOT_URLCONF = "testproject.benchmark.store.web"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
INSTALLED_APPS = ["testproject.benchmark.store", *filter(None, [SYSTEM.app])]
DATABASES = {
    "default": dj_database_url.config(
        "BENCHMARK_DATABASE_URL",
        # Under ASGI each request has a thread of its own, which can't reuse a connection.
        conn_max_age=0 if os.environ.get("BENCHMARK_SERVER") == "uvicorn" else None,
    )
}
CACHES = {"default": {**SYSTEM.cache, "LOCATION": REDIS_URL, "TIMEOUT": TTL}}

CACHEOPS_REDIS = REDIS_URL
CACHEOPS = {"store.*": {"ops": "all", "timeout": TTL}}
CACHALOT_TIMEOUT = TTL

if SYSTEM.app == "django_cachecontract":
    MIDDLEWARE = ["django_cachecontract.middleware.CacheContractMiddleware"]
    CACHECONTRACT = {
        "TENANT_RESOLVER": "testproject.benchmark.store.web.shop_of",
        "DEFAULTS": {"owner": "catalog", "max_stale": 5},
    }

if SYSTEM.client == "queries.Queries":
    FORUM = ["Site", "Member", "Board", "Tag", "Thread", "Post"]
    CACHECONTRACT["TENANT_MODEL"] = "store.Site"
    CACHECONTRACT["QUERIES"] = {f"store.{name}": {} for name in FORUM}
