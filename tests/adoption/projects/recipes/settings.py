from common_settings import *  # noqa: F403

INSTALLED_APPS = ["django.contrib.sites", "django_cachecontract", "blog"]
