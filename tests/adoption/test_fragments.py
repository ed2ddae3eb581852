from datetime import UTC, datetime

import pytest
from django.contrib.auth.models import User
from django.template import Context, Engine, TemplateSyntaxError, engines
from django.test.utils import override_script_prefix
from django.urls import include, path, set_urlconf
from django.utils import timezone, translation
from django.utils.safestring import mark_safe

from django_cachecontract import InvalidKey, cached, scope, tenant
from django_cachecontract.checks import check_project
from django_cachecontract.contracts import registry
from django_cachecontract.exceptions import InvalidContract
from django_cachecontract.functions.discovery import declare_fragments
from django_cachecontract.testing import assert_hits, assert_misses
from testproject.shop.models import Product, Review
from tests.adoption.examples import files_in
from tests.harness.factories import ReviewFactory, ShopFactory

TERMS = 'tenant="shop" owner="tests" max_stale=5'


def source(body, given="", terms=TERMS):
    return (
        f'{{% load cachecontract %}}{{% cached "t.part" {terms} {given} %}}{body}{{% endcached %}}'
    )


def fragment(*args, **kwargs):
    return engines["django"].from_string(source(*args, **kwargs))


@pytest.fixture
def visit(rf):
    request = rf.get("/?token=secret")
    request.user = User(pk=1, username="ada", is_staff=True)
    return request


def test_the_manuals_card(db, product, django_assert_num_queries):
    card = engines["django"].from_string(files_in("functions.md")["shop/templates/shop/card.html"])

    def render():
        return card.render({"product": Product.cached.by_id.get(product.pk)}).split()

    assert render() == ["<h2>Kettle</h2>", "<p>0", "reviews</p>"]
    with django_assert_num_queries(0), assert_hits(1, "shop.card"):
        render()
    ReviewFactory(product=product)
    assert render()[1] == "<p>1"
    Product.objects.update(name="<Tea>")
    assert render()[0] == "<h2>&lt;Tea&gt;</h2>"


def test_a_fragment_inherits_from_contracts_read_inside(db, product, monkeypatch):
    monkeypatch.setattr(Product, "rating", lambda self: Review.cached.rating.get(self), False)
    template = fragment("{{ p.rating.count }}", "with p=product")
    assert template.render({"product": product}) == "0"
    ReviewFactory(product=product)
    assert template.render({"product": product}) == "1"
    with tenant(ShopFactory()):
        assert template.render({"product": product}) == "0"


@pytest.mark.parametrize(
    ("body", "name"),
    [
        ("{% csrf_token %}", "csrf_token"),
        ("{{ csrf_token }}", "csrf_token"),
        ("{{ user.username }}", "user"),
        ("{% if user.is_staff and 1 == 1 %}staff{% endif %}", "user"),
        ("{{ request.path }}", "request"),
        ("{% querystring page=2 %}", "request"),
        ("{% for message in messages %}{% endfor %}", "messages"),
        ("{{ 1|add:balance }}", "balance"),
        ("{{ balance }}", "balance"),
        ("{% if balance is None %}none{% endif %}", "balance"),
        ("{% if on_other_pages %}sale{% endif %}", "on_other_pages"),
        ("{% include 'shop/cards.html' %}", "products"),
    ],
)
def test_nothing_personal_is_kept_unasked(db, product, visit, caplog, body, name):
    template, plain = fragment(body), engines["django"].from_string(body)
    for balance in (7, 8):
        visit.user.username = f"user {balance}"
        with assert_hits(0, "t.part"):
            html = template.render({"balance": balance}, visit)
        expected = plain.render({"balance": balance}, visit)
        assert html == expected or (name == "csrf_token" and len(html) == len(expected) >= 64)
    assert caplog.text.count(f"t.part wasn't kept. It uses '{name}'") == 1


def test_a_branch_that_uses_the_page_spoils_no_other_result(db, product, visit):
    inner = source("{% if mine %}{{ user }}{% else %}anyone{% endif %}", "with mine=mine")
    template = fragment(inner.replace("t.part", "t.inner"), "with mine=mine")
    for name in ("ada", "bo"):
        visit.user.username = name
        assert template.render({"mine": True}, visit) == name
        with assert_hits(name == "bo", "t.part"):
            assert template.render({"mine": False}, visit) == "anyone"


def test_a_user_can_be_passed(db, product, visit):
    template = fragment("{{ user }}", "with user=user")
    assert template.render({}, visit) == "ada"
    visit.user = User(pk=2, username="bo")
    assert template.render({}, visit) == "bo"
    del visit.user
    assert template.render({}, visit) == "AnonymousUser"
    with pytest.raises(InvalidKey, match="argument 'r' is a WSGIRequest"):
        fragment("", "with r=request").render({}, visit)


def test_ordinary_tags_work_inside_a_loop(db, product, visit):
    body = "{% url 'admin:index' %}"
    body += "{% for n in ns %}{{ forloop.counter }}{% cycle 'a' 'b' %}{% endfor %}"
    page = "{% for x in 'xy' %}" + source(body, "with ns='...'") + "{% endfor %}"
    with assert_hits(1):
        assert engines["django"].from_string(page).render({}, visit) == "/admin/1a2b3a" * 2


def test_what_cannot_come_from_the_page_may_be_absent(db, product):
    part = engines["django"].from_string("{{ a }}{{ optional|default:'-' }}").template
    body = "{% include part with a=1 only %}{% include part with a=2 %}"
    loaders = [("django.template.loaders.locmem.Loader", {"part": part.source})]
    engine = Engine(loaders=loaders, libraries=part.engine.libraries)
    page = engine.from_string(source(body, "with part='part' optional=optional"))
    assert page.render(Context()) == "1-2-"
    assert page.render(Context({"optional": "!"})) == "1-2!"


def test_what_changes_the_output_is_in_the_key(db, product):
    template = fragment("{{ v }}", "with v=v")
    assert template.render({"v": mark_safe("<b>")}) == "<b>"
    assert template.render({"v": "<b>"}) == "&lt;b&gt;"
    assert template.template.render(Context({"v": "<b>"}, autoescape=False)) == "<b>"
    assert fragment("[{{ v }}]", "with v=v").render({"v": "<b>"}) == "[&lt;b&gt;]"
    assert template.render({"v": 1.5}) == "1.5"
    with translation.override("de"):
        assert template.render({"v": 1.5}) == "1,5"
    noon = {"v": datetime(2026, 1, 1, 12, tzinfo=UTC)}
    assert "noon" in template.render(noon)
    with timezone.override("Asia/Tokyo"):
        assert "9 p.m." in template.render(noon)


def test_links_follow_the_request(db, product, visit):
    def page(request):
        """Never called."""

    class TwoSites:
        urlpatterns = [
            path(f"{name}/", include(([path("", page, name="index")], "admin"), name))
            for name in ("north", "south")
        ]

    template = fragment("{% url 'admin:index' %}")
    visit.current_app = "north"
    assert template.render({}, visit) == "/admin/"
    with override_script_prefix("/under/"):
        assert template.render({}, visit) == "/under/admin/"
    set_urlconf(TwoSites)
    try:
        assert template.render({}, visit) == "/north/"
        visit.current_app = "south"
        assert template.render({}, visit) == "/south/"
    finally:
        set_urlconf(None)


def test_vary_by_user(db, product):
    template = fragment("hello", terms=f'{TERMS} vary="user, locale"')
    with assert_misses(2):
        for user in (1, 2, 1):
            with scope(user=user):
                template.render({})


def test_shared_needs_approval_to_depend_on_tenant_rows(db):
    with pytest.raises(InvalidContract, match="E007"):
        fragment("", terms='tenant=SHARED owner="t" max_stale=5 depends="shop.Review"').render({})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (source("", terms="max_stale=seconds"), "quoted text or a number"),
        (source("", terms="product=1"), "no term 'product'"),
        (source("", "product"), "Write"),
        (source("{% block a %}{% endblock %}"), "holds a block"),
        (source("") + source("", terms="tenant=SHARED"), "already declares"),
        ("{% load cachecontract %}{% cached %}{% endcached %}", "Write"),
    ],
)
def test_mistakes_are_syntax_errors(text, message):
    with pytest.raises(TemplateSyntaxError, match=message):
        engines["django"].from_string(text)


def test_editing_a_templates_terms_takes_effect(db, product):
    files = {"page": source("a")}
    engine = Engine(
        loaders=[("django.template.loaders.locmem.Loader", files)],
        libraries={"cachecontract": "django_cachecontract.templatetags.cachecontract"},
    )
    assert engine.render_to_string("page") == "a"
    files["page"] = source(
        "{{ p.reviews.count }}", "with p=p", f'{TERMS} depends="shop.Review:shop"'
    )
    assert engine.render_to_string("page", {"p": product}) == "0"
    ReviewFactory()
    with assert_hits(1):
        engine.render_to_string("page", {"p": product})


def test_fragments_nest(db, product, visit):
    inner = source("{{ p.reviews.count }}", "with p=p", f'{TERMS} depends="shop.Review"')
    template = fragment(inner.replace("t.part", "t.inner"), "with p=p")
    assert template.render({"p": product}, visit) == "0"
    ReviewFactory(product=product)
    assert template.render({"p": product}, visit) == "1"
    with assert_hits(1):
        template.render({"p": product}, visit)


def test_a_fragment_cannot_lend_its_terms_to_a_function():
    cached(name="t.part", tenant="shop", owner="tests", max_stale=5)(source)
    with pytest.raises(TemplateSyntaxError, match=r"can't be named 't\.part'"):
        fragment("", terms='tenant=SHARED owner="tests" max_stale=5')
    assert registry.find("t.part").scoped


def test_fragments_are_found_before_they_are_rendered(settings, tmp_path):
    (tmp_path / "shop").mkdir()
    (tmp_path / "shop/broken.html").write_text("{% cached oops %}")
    (tmp_path / "shop/logo.png").write_bytes(b"\xff{% cached ")
    (tmp_path / "shop/part.html").write_text(source(""))
    settings.TEMPLATES = [settings.TEMPLATES[0] | {"DIRS": [tmp_path, tmp_path / "absent"]}]
    declare_fragments.cache_clear()
    declare_fragments()
    assert registry.find("t.part").owner == "tests"


def test_the_system_check_judges_a_fragments_terms(settings, tmp_path):
    (tmp_path / "part.html").write_text(source("", terms="tenant=SHARED max_stale=5"))
    settings.TEMPLATES = [settings.TEMPLATES[0] | {"DIRS": [tmp_path]}]
    declare_fragments.cache_clear()
    assert [problem.id for problem in check_project(None)] == ["cachecontract.E004"]
