"""A site whose views each test supplies. The tenant is in X-Shop, or else in the host's name."""

import re

from django.conf import settings
from django.http import HttpResponse
from django.test import override_settings
from django.urls import clear_url_caches, re_path

from django_cachecontract.http import headers
from testproject.shop.models import Shop
from tests.app.models.pages import Leaflet, Poster
from tests.harness.factories import ShopFactory

OURS = "django_cachecontract.middleware.CacheContractMiddleware"
CONDITIONAL = "django.middleware.http.ConditionalGetMiddleware"

urlpatterns = []


def resolve(request):
    slug = request.headers.get("X-Shop") or request.get_host().partition(".")[0]
    return Shop.cached.by_slug.get_many([slug]).get(slug)


class Site:
    """Two shops, north and south, each with a leaflet that holds its name."""

    def __init__(self, stack):
        self.stack = stack
        self.poster = Poster.objects.create(text="poster")
        self.north, self.south = (
            Leaflet.objects.create(shop=ShopFactory(slug=slug), text=slug, poster=self.poster)
            for slug in ("north", "south")
        )
        self.settings(ROOT_URLCONF=__name__)
        self.configure()
        stack.callback(urlpatterns.clear)

    def settings(self, **values):
        self.stack.enter_context(override_settings(**values))

    def configure(self, **values):
        self.settings(CACHECONTRACT={"TENANT_RESOLVER": resolve, **values})

    def middleware(self, above=(), below=(), first=False):
        usual = [path for path in settings.MIDDLEWARE if path != OURS]
        ours = [*above, OURS, *below]
        self.settings(MIDDLEWARE=[*ours, *usual] if first else [*usual, *ours])

    def serve(self, view, pattern=r"^$"):
        urlpatterns.insert(0, re_path(pattern, view))
        clear_url_caches()

    def read(self, contract="plain"):
        """The current tenant's leaflet's text, or the poster's."""
        if contract.startswith("shared"):
            return getattr(Poster.cached, contract).get(self.poster.pk).text
        found = getattr(Leaflet.cached, contract).get_many([self.north.pk, self.south.pk])
        return "".join(leaflet.text for leaflet in found.values())

    def view(self, *contracts, status=200, headers=None):
        def view(request):
            return HttpResponse("".join(map(self.read, contracts)), status=status, headers=headers)

        return view


def cache_control(response):
    return dict(headers.directives(response))


def is_private(response):
    found = cache_control(response)
    return found.get("private") == "" and not found.keys() & {"public", "s-maxage"}


def is_public(response):
    found = cache_control(response)
    return "public" in found and int(found["s-maxage"]) > 0 and "private" not in found


def tags_of(response):
    return set(re.split("[ ,]", response.get("Surrogate-Key") or response["Cache-Tag"]))
