"""What the small projects share. The test that runs one says where its servers are."""

import os

import dj_database_url

SECRET_KEY = "for tests"
ALLOWED_HOSTS = ["*"]
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
ROOT_URLCONF = "urls"
MIDDLEWARE = ["django_cachecontract.middleware.CacheContractMiddleware"]
DATABASES = {"default": dj_database_url.parse(os.environ["DATABASE_URL"])}
if url := os.environ["REDIS_URL"]:
    CACHES = {"default": {"BACKEND": "django_redis.cache.RedisCache", "LOCATION": url}}
