from common_settings import *  # noqa: F403

INSTALLED_APPS = ["django.contrib.contenttypes", "django_cachecontract", "shop"]
CACHECONTRACT = {"TENANT_RESOLVER": "urls.find_shop"}
