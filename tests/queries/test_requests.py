"""Cached queries in requests: unchanged responses, views that write, and the edge."""

import pytest
from asgiref.sync import async_to_sync
from django import forms
from django.conf import settings
from django.contrib import admin
from django.contrib.auth.models import Permission, User
from django.contrib.contenttypes.models import ContentType
from django.core.cache import cache
from django.core.paginator import Paginator
from django.db import transaction
from django.http import HttpResponse, StreamingHttpResponse
from django.template import engines
from django.template.response import SimpleTemplateResponse
from django.test import AsyncClient, Client, override_settings
from django.urls import path
from django.views.decorators.cache import cache_page
from rest_framework import generics, serializers

from django_cachecontract import bypass
from django_cachecontract.http import edge_cache, tags
from django_cachecontract.planning.dependency_keys import EVERYTHING
from django_cachecontract.queries import records
from tests.app.models.debates import Chamber, Debate
from tests.harness import loads
from tests.queries.conftest import declare, unlisting

debates = Debate.objects
one_stack = pytest.mark.stacks("sqlite-embedded")
#: Tells a ``get()`` from the read that a write makes of its rows' old values.
GET = "LIMIT 21"
pytestmark = pytest.mark.urls(__name__)


def titles(request):
    return HttpResponse(" ".join(each.title for each in debates.all()))


async def atitles(request):
    return HttpResponse(" ".join([each.title async for each in debates.all()]))


def in_atomic(request):
    with transaction.atomic():
        return titles(request)


def lazily(request):
    template = engines["django"].from_string("{{ debates|join:' ' }}")
    return SimpleTemplateResponse(template, {"debates": debates.all()})


def counting(request):
    debate = debates.get(title="First")
    debate.views += 1
    debate.save()
    return HttpResponse(f"{debate.views} {debate.chamber.name}")


def renaming(request):
    request.chamber.save()
    return HttpResponse()


class Choice(forms.Form):
    chamber = forms.ModelChoiceField(Chamber.objects.order_by("name"))


def paged(request):
    page = Paginator(debates.all(), 2).get_page(2)
    form = Choice({"chamber": page[0].chamber_id})
    return HttpResponse(f"{page} {page[0]} {form.is_valid()} {form.cleaned_data['chamber'].name}")


class DebateSerializer(serializers.ModelSerializer):
    class Meta:
        model, depth, fields = Debate, 1, ("title", "scribe", "keywords")


class DebateList(generics.ListAPIView):
    authentication_classes = permission_classes = ()
    queryset, serializer_class = debates.all(), DebateSerializer


def reading_middleware(get_response):
    def middleware(request):
        request.chamber = Chamber.objects.get(name="north")
        return get_response(request)

    return middleware


def streamed(request):
    return StreamingHttpResponse(str(debates.count()) for _ in range(3))


staff_site = admin.AdminSite(name="staff")
staff_site.register(
    Debate,
    list_display=["title", "chamber"],
    list_filter=["chamber"],
    list_select_related=["chamber"],
)

urlpatterns = [
    path("staff/", staff_site.urls),
    path("streamed", streamed),
    path("titles", titles),
    path("async", atitles),
    path("atomic", in_atomic),
    path("lazy", lazily),
    path("lazy-bypass", bypass()(lazily)),
    path("counting", counting, name="counting"),
    path("renaming", renaming),
    path("paged", paged),
    path("api", DebateList.as_view()),
    path("page-cache", cache_page(60)(titles)),
    path("edge", edge_cache(tenant_in="path")(titles)),
]


def visit(path, method="get", client=None, only=""):
    """The response, and how many SELECTs it took."""
    send = getattr(client or Client(), method)
    with loads() as seen:
        response = (async_to_sync(send) if isinstance(client, AsyncClient) else send)(path)
    assert response.status_code == 200
    return response, sum(only in sql for sql in seen)


def counts(path, **options):
    return [visit(path, **options)[1] for _ in range(3)]


@pytest.mark.parametrize("client", [Client, AsyncClient])
def test_get_and_head_are_cached_and_other_methods_are_not(data, client):
    assert counts("/titles", client=client()) == [1, 0, 0]
    assert counts("/async", client=client(), method="head") == [0, 0, 0]
    assert counts("/titles", client=client(), method="post") == [1, 1, 1]
    debates.filter(title="First").update(title="New")
    assert visit("/async", client=client())[0].content == b"New Second Other"


@one_stack
@pytest.mark.parametrize("path", ["/titles", "/lazy", "/paged", "/api"])
def test_the_response_is_the_uncached_one(stack, data, path):
    with override_settings(CACHECONTRACT={"CACHE_STATUS": True}):
        plain, _ = visit(path)
    declare(stack, CACHE_STATUS=True)
    visit(path)
    cached, count = visit(path)
    assert (cached.content, dict(cached.headers), count) == (plain.content, dict(plain.headers), 0)


@one_stack
def test_the_page_cache_is_not_vetoed(data):
    visit("/page-cache")
    debates.update(title="New")
    try:
        assert visit("/page-cache")[0].content == b"First Second Other"
    finally:
        cache.clear()


@one_stack
def test_bypass_covers_a_lazily_rendered_response(data):
    assert (counts("/lazy"), counts("/lazy-bypass")) == ([1, 0, 0], [1, 1, 1])


@pytest.mark.parametrize("client", [Client, AsyncClient])
def test_only_the_atomic_block_of_atomic_requests_is_cached(stack, data, client):
    stack.connect("default", ATOMIC_REQUESTS=True)
    visit("/titles", client=client())
    assert counts("/titles", client=client())[1:] == [0, 0]
    assert counts("/atomic", client=client()) == [1, 1, 1]


def test_a_view_that_writes_a_model_reads_it_from_the_database(stack, data):
    assert visit("/counting")[0].content == b"1 north"
    stack.raw_connection().cursor().execute("UPDATE app_debate SET views = 10")
    assert counts("/counting", only=GET) == [1, 1, 1]  # Its chamber is still cached.
    assert visit("/counting")[0].content == b"14 north"
    assert records.writing_views() == {"counting": {"app_debate"}}
    assert counts("/titles") == [1, 0, 0]


@one_stack
def test_middleware_is_cached_but_not_for_a_view_that_writes_what_it_read(data):
    with override_settings(MIDDLEWARE=[f"{__name__}.reading_middleware", *settings.MIDDLEWARE]):
        assert counts("/titles") == [2, 0, 0]
        visit("/renaming")
        assert counts("/titles")[1:] == [0, 0]
        assert visit("/renaming", only=GET)[1] == 1
    assert {"written by view": 1} in [record.uncached for record in records.snapshot()]


@pytest.mark.stacks("sqlite-embedded", "postgres-redis")
def test_an_edge_page_gets_the_bound_and_the_tags(stack, data):
    declare(stack, {"app.Debate": {"max_stale": 8}}, EDGE={"TAG_HEADER": "Surrogate-Key"})
    response, _ = visit("/edge")
    directives = dict(part.partition("=")[::2] for part in response["Cache-Control"].split(", "))
    assert "public" in directives
    assert 1 <= int(directives["s-maxage"]) < 8
    found = set(response["Surrogate-Key"].split())
    assert tags.tag(EVERYTHING) in found
    assert len(found) > 4


@one_stack
def test_a_streamed_body_reads_the_database(data):
    response, _ = visit("/streamed")
    with loads() as seen:
        assert b"".join(response) == b"333"
    assert len(seen) == 3


@pytest.mark.stacks("sqlite-embedded", "postgres-redis")
def test_the_admin_and_the_auth_backend_are_cached_and_follow_a_revocation(stack, data):
    stack.enter_context(unlisting())
    approved = {"approved_by": "security"}
    declare(stack, {"auth.*": approved, "contenttypes.*": {}}, probe=User)
    user, client = User.objects.create(username="staff", is_staff=True), Client()
    content_type = ContentType.objects.get_for_model(Debate)
    may_view, _ = Permission.objects.get_or_create(
        codename="view_debate", content_type=content_type
    )
    user.user_permissions.add(may_view)
    client.force_login(user)
    for _ in range(2):
        with loads() as seen:
            response = client.get("/staff/app/debate/")
        assert b"Second" in response.content
    assert [sql for sql in seen if "django_session" not in sql] == []
    user.user_permissions.clear()
    assert client.get("/staff/app/debate/").status_code == 403
    User.objects.update(is_active=False)
    assert client.get("/staff/app/debate/").status_code == 302
