"""Laid over the plain project."""

from common_settings import *  # noqa: F403
from common_settings import MIDDLEWARE

INSTALLED_APPS = ["django.contrib.staticfiles", "debug_toolbar", "django_cachecontract", "shop"]
MIDDLEWARE = ["debug_toolbar.middleware.DebugToolbarMiddleware", *MIDDLEWARE]
ROOT_URLCONF = "toolbar_tests"
STATIC_URL = "static/"
TEMPLATES = [{"BACKEND": "django.template.backends.django.DjangoTemplates", "APP_DIRS": True}]
DEBUG_TOOLBAR_CONFIG = {
    "IS_RUNNING_TESTS": False,
    "RENDER_PANELS": False,
    "SHOW_TOOLBAR_CALLBACK": lambda request: True,
}
