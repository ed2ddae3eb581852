"""Each site has a settings module, and a module with its data, pages and writes."""

import os
from pathlib import Path

#: "none", "cachalot" or "cachecontract".
SYSTEM = os.environ["TRIAL_SYSTEM"]
FOLDER = Path(os.environ["TRIAL_FOLDER"])
DATABASES = {
    "default": {"ENGINE": "django.db.backends.sqlite3", "NAME": FOLDER / f"{SYSTEM}.sqlite3"}
}
CACHES = {
    alias: {
        "BACKEND": "django.core.cache.backends.locmem.LocMemCache",
        "LOCATION": alias,
        "OPTIONS": {"MAX_ENTRIES": 100_000},
    }
    for alias in ("default", "cachalot")
}
#: What each system adds to the site's own apps and middleware.
APPS = {"none": [], "cachalot": ["cachalot"], "cachecontract": ["django_cachecontract"]}[SYSTEM]
FIRST_MIDDLEWARE = ["django_cachecontract.middleware.CacheContractMiddleware"] * (
    SYSTEM == "cachecontract"
)
