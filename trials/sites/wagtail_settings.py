"""The settings of a new Wagtail project, whose only app is the trial's own blog."""

from . import APPS, CACHES, DATABASES, FIRST_MIDDLEWARE, FOLDER  # noqa: F401

SECRET_KEY = "for the trial only"
ALLOWED_HOSTS = ["*"]
ROOT_URLCONF = "trials.sites.blog.urls"
STATIC_URL, MEDIA_URL, MEDIA_ROOT = "/static/", "/media/", FOLDER / "media"
WAGTAIL_SITE_NAME, WAGTAILADMIN_BASE_URL = "Trial", "http://alpha.test"
WAGTAIL_ENABLE_UPDATE_CHECK, WAGTAIL_GRAVATAR_PROVIDER_URL = False, None
SESSION_ENGINE = "django.contrib.sessions.backends.cache"
EMAIL_BACKEND = "django.core.mail.backends.dummy.EmailBackend"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
CACHALOT_CACHE = "cachalot"

_WAGTAIL = ["contrib.redirects", "sites", "users", "documents", "images", "search", "admin"]
_DJANGO = ["auth", "contenttypes", "sessions", "messages", "staticfiles"]
INSTALLED_APPS = [
    "trials.sites.blog",
    *(f"wagtail.{name}" for name in _WAGTAIL),
    *["wagtail", "wagtail.api.v2", "modelcluster", "taggit", "rest_framework", "django_filters"],
    *(f"django.contrib.{name}" for name in _DJANGO),
    *APPS,
]
MIDDLEWARE = [
    *FIRST_MIDDLEWARE,
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "wagtail.contrib.redirects.middleware.RedirectMiddleware",
]
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
            ]
        },
    }
]
CACHECONTRACT = {
    "DEFAULTS": {"owner": "web", "max_stale": 30},
    "QUERIES": {"*": {"approved_by": "security"}},
}
