"""Hands a test's settings to the processes that it starts, through their environment."""

import os
import pickle

from django.conf import settings

VARIABLE = "CACHECONTRACT_TEST_SETTINGS"
INHERITED = ["DATABASES", "DATABASE_ROUTERS", "CACHES", "CACHECONTRACT"]


def child_environment(overrides=None):
    values = {name: getattr(settings, name) for name in INHERITED if hasattr(settings, name)}
    return {
        "DJANGO_SETTINGS_MODULE": "tests.settings",
        VARIABLE: pickle.dumps(values | (overrides or {})).hex(),
    }


def inherited_settings():
    return pickle.loads(bytes.fromhex(os.environ[VARIABLE])) if VARIABLE in os.environ else {}
