"""Resolving a URL may run the site's own code, so finding the view early mustn't."""

import pytest
from django.conf import settings
from django.db.models import F
from django.http import HttpResponse
from django.test import Client, override_settings
from django.urls import converters, path

from tests.app.models.debates import Chamber, Debate
from tests.harness import loads

pytestmark = pytest.mark.stacks("sqlite-embedded")


class DebateConverter(converters.StringConverter):
    calls = 0

    def to_python(self, value):
        type(self).calls += 1
        return Debate.objects.filter(title=value).first()


def counting(request, debate):
    debate.views += 1
    debate.save()
    return HttpResponse(str(debate.views))


def writing_middleware(get_response):
    def middleware(request):
        Debate.objects.filter(title="Second").update(views=F("views") + 1)
        return get_response(request)

    return middleware


def renaming_middleware(get_response):
    def middleware(request):
        Chamber.objects.get(name="north").save()
        return get_response(request)

    return middleware


def visit(url):
    before = DebateConverter.calls
    response = Client().get(url)
    assert DebateConverter.calls == before + 1
    return response


@pytest.fixture(autouse=True)
def urls(settings):
    converters.register_converter(DebateConverter, "debate")

    class Urls:
        urlpatterns = (path("<debate:debate>", counting),)

    settings.ROOT_URLCONF = Urls
    yield
    del converters.REGISTERED_CONVERTERS["debate"]
    converters.get_converters.cache_clear()


def with_middleware(name):
    return override_settings(MIDDLEWARE=[f"{__name__}.{name}", *settings.MIDDLEWARE])


def test_a_converter_may_read_what_its_view_writes(data):
    assert [visit("/First").content for _ in range(3)] == [b"1", b"2", b"3"]


def test_a_write_before_the_view_runs_no_converter(data):
    with with_middleware("writing_middleware"):
        assert visit("/First").status_code == 200


def test_middleware_that_writes_a_model_reads_it_from_the_database(data):
    with with_middleware("renaming_middleware"):
        visit("/First")
        with loads() as seen:
            visit("/First")
    assert sum("LIMIT 21" in str(sql) for sql in seen) == 1
