"""pretalx's own settings, for a machine with no Redis and no collected static files."""

import os

from . import APPS, FIRST_MIDDLEWARE, FOLDER

os.environ.update(PRETALX_DATA_DIR=str(FOLDER / "data"), PRETALX_NO_INITIAL_LOG="1")

from pretalx.settings import *  # noqa: F403
from pretalx.settings import INSTALLED_APPS, MIDDLEWARE, STORAGES

from . import CACHES, DATABASES  # noqa: F401

SESSION_ENGINE, SESSION_CACHE_ALIAS = "django.contrib.sessions.backends.cache", "default"
STORAGES["staticfiles"] = {"BACKEND": "django.contrib.staticfiles.storage.StaticFilesStorage"}
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
EMAIL_BACKEND = "django.core.mail.backends.dummy.EmailBackend"
VITE_DEV_MODE = True  # Its scripts need not be built.
CACHALOT_CACHE = "cachalot"

INSTALLED_APPS += APPS
MIDDLEWARE = FIRST_MIDDLEWARE + MIDDLEWARE
CACHECONTRACT = {
    "TENANT_MODEL": "event.Event",
    "DEFAULTS": {"owner": "web", "max_stale": 30},
    "QUERIES": {"*": {"approved_by": "security"}},
}
