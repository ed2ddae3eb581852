from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from django.test import override_settings

from django_cachecontract import cached_queries
from django_cachecontract.models import ListedWatch
from tests.app.models.debates import Bookmark, Chamber, Debate, Keyword, Scribe, Seal, Survey
from tests.harness import loads, wait_until
from tests.harness.factories import ShopFactory

MODELS = (Chamber, Bookmark, Debate, Keyword, Scribe, Seal, Survey)
SETTINGS = {
    "DEFAULTS": {"owner": "web", "max_stale": 30},
    "QUERIES": {model._meta.label: {} for model in MODELS},
}


def selects(read):
    """How many SELECTs it sends, in a block of its own."""
    with loads() as seen, cached_queries():
        read()
    return len(seen)


def is_cached(read):
    selects(read)
    return selects(read) == 0


def declare(stack, queries=None, probe=Chamber, **others):
    given = SETTINGS | {"QUERIES": SETTINGS["QUERIES"] | (queries or {})} | others
    stack.enter_context(override_settings(CACHECONTRACT=given))
    wait_until(lambda: is_cached(probe.objects.filter(pk=-1).exists))


@contextmanager
def unlisting():
    """The list of watches outlasts a test, and other tests write to Django's own tables."""
    listed = list(ListedWatch._base_manager.values_list("pk", flat=True))
    yield
    ListedWatch._base_manager.exclude(pk__in=listed).delete()


@pytest.fixture
def data(stack):
    """Two shops, each with a chamber, and the models of ``MODELS`` cached."""
    declare(stack)
    north, south = (
        Chamber.objects.create(shop=ShopFactory(slug=name), name=name)
        for name in ("north", "south")
    )
    ann, bob = (Scribe.objects.create(name=name) for name in ("Ann", "Bob"))
    Seal.objects.create(scribe=ann, text="Regards")
    first = Debate.objects.create(chamber=north, scribe=ann, title="First", details={"tags": ["a"]})
    second = Debate.objects.create(chamber=north, title="Second", views=5, rating="2.50")
    other = Survey.objects.create(chamber=south, scribe=bob, title="Other", question="Why?")
    first.keywords.add(*(Keyword.objects.create(word=word) for word in ("red", "blue")))
    Bookmark.objects.create(target=first)
    return SimpleNamespace(
        north=north, south=south, ann=ann, bob=bob, first=first, second=second, other=other
    )
