"""SQLite and embedded mode, unless DATABASE_URL and REDIS_URL name servers."""

import os
from pathlib import Path

import dj_database_url

BASE_DIR = Path(__file__).resolve().parent.parent

SECRET_KEY = os.environ.get("SECRET_KEY") or "django-insecure-for-the-example-shop-only"
# Off, because logging every query would slow the ORM and flatter the cache.
DEBUG = False
ALLOWED_HOSTS = ["localhost", "127.0.0.1", "[::1]"]

INSTALLED_APPS = [
    "django.contrib.admin",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.messages",
    "django.contrib.sessions",
    "django.contrib.staticfiles",
    "django_cachecontract",
    "testproject.benchmark",
    "testproject.search",
    "testproject.shop",
    "testproject.soak",
]

MIDDLEWARE = [
    "django.middleware.security.SecurityMiddleware",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
    "django_cachecontract.middleware.CacheContractMiddleware",
]

CACHECONTRACT = {
    "TENANT_RESOLVER": "testproject.shop.tenancy.from_request",
    # With check_every, a process asks for others' changes once a second and not once a page.
    "DEFAULTS": {"owner": "web", "max_stale": 5, "check_every": 1},
    # For the pages in plain ORM code.
    "QUERIES": {
        "search.*": {},
        "shop.Product": {},
        "shop.Review": {},
        "shop.Shop": {},
    },
}

if DATABASE_URL := os.environ.get("DATABASE_URL"):
    DATABASES = {"default": dj_database_url.parse(DATABASE_URL)}
else:
    DATABASES = {
        "default": {"ENGINE": "django.db.backends.sqlite3", "NAME": BASE_DIR / "demo.sqlite3"}
    }
if DATABASES["default"]["ENGINE"] == "django.db.backends.sqlite3":
    # Checkout reads and then writes. If it took the lock late, two at once would fail, not queue.
    OPTIONS = DATABASES["default"].setdefault("OPTIONS", {})
    OPTIONS.setdefault("transaction_mode", "IMMEDIATE")
    # Every product page counts a view, and shouldn't wait for the disk to do so.
    OPTIONS.setdefault("init_command", "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL")

if REDIS_URL := os.environ.get("REDIS_URL"):
    CACHES = {"default": {"BACKEND": "django_redis.cache.RedisCache", "LOCATION": REDIS_URL}}

CELERY_BROKER_URL = REDIS_URL or "memory://"
CELERY_BEAT_SCHEDULE = {
    name: {
        "task": f"django_cachecontract.tasks.{name}",
        "schedule": seconds,
        # One run does the work of all that queued up while no worker ran.
        "options": dict.fromkeys(["expires", "expire_seconds"], max(seconds, 5)),
    }
    for name, seconds in [
        ("drain_outbox", 1),
        ("purge_edge", 1),
        ("publish_events", 1),
        ("refresh_ahead", 2),
        ("check_health", 30),
        ("audit", 600),
    ]
}

ROOT_URLCONF = "testproject.urls"
WSGI_APPLICATION = "testproject.wsgi.application"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
STATIC_URL = "static/"
TIME_ZONE = "UTC"

TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
            ],
        },
    },
]

# Without DEBUG, Django would only email its errors.
LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "handlers": {"stderr": {"class": "logging.StreamHandler", "level": "WARNING"}},
    "root": {"handlers": ["stderr"]},
    "loggers": {"django.request": {"level": "ERROR"}},
}
