"""Each mistake in a declaration or a setting is a system check with a stable id and a hint."""

import re
from datetime import timedelta
from io import StringIO

import pytest
from django.contrib.auth.models import Permission, User
from django.core.checks import run_checks
from django.core.exceptions import ImproperlyConfigured
from django.core.management import call_command
from django.db.migrations.state import ModelState
from django.db.models import Q
from django.db.models.functions import Now
from django.test.utils import isolate_apps

from django_cachecontract import SHARED, CachedList, CachedRow, CachedValue, conf, register, tenant
from django_cachecontract.contracts import registry
from testproject.shop.models import OrderLine, Product, Shop
from tests.app.models.catalog import Diary, Sample
from tests.harness import ROOT

GOOD = {"name": "trial", "key": ["pk"], "tenant": "shop", "owner": "tests", "max_stale": 5}


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    with monkeypatch.context() as patch:
        declared = {model: list(each) for model, each in registry._declared.items()}
        patch.setattr(registry, "_declared", declared)
        yield
    conf.reset()


def problems():
    found = run_checks(databases=[])
    return [message for message in found if message.id.startswith("cachecontract.")]


def row(**terms):
    return CachedRow(**GOOD | terms)


MISTAKES = [
    (Product, row(key=["skuu"]), "E001", "Did you mean 'sku'"),
    (Product, row(key=["attributes"]), "E001", "structured"),
    (Product, row(tenant="shopp"), "E001", "Did you mean 'shop'"),
    (Product, row(select_related=["catgory"]), "E001", "Did you mean 'category'"),
    (Product, row(select_related=["reviews"]), "E001", "select_related"),
    (Product, row(condition=Q(nothing=1)), "E001", "nothing"),
    (Product, row(manager="object"), "E001", "Did you mean 'objects'"),
    (Product, CachedList(**GOOD, order_by=["nothing"]), "E001", "nothing"),
    (Product, row(name="by_id"), "E002", "twice"),
    (Product, row(name="not a name"), "E002", "named"),
    (Product, "by_id", "E002", "named"),
    (Product, row(key=["name"]), "E003", "unique"),
    (Product, row(key=["sku"], tenant=SHARED, approved_by="x"), "E003", "unique"),
    (Product, row(tenant=None), "E004", "no tenant"),
    (Product, row(owner=" "), "E004", "no owner"),
    (Product, row(max_stale=None), "E004", "no max_stale"),
    (Product, row(max_stale=-1), "E005", "max_stale=-1"),
    (Product, row(max_stale=True), "E005", "max_stale=True"),
    (Product, row(ttl=timedelta(seconds=-1)), "E005", "ttl="),
    (Product, row(ttl=float("inf")), "E005", "ttl=inf"),
    (Product, row(hit_rate_target=90), "E005", "0.9"),
    (Product, row(stale_if_error=30), "E005", "True or False"),
    (Product, row(vary="session"), "E005", "'user', 'locale'"),
    (Product, CachedList(**GOOD, limit=10**6), "E005", "10000"),
    (Product, CachedList(**GOOD, order_by="?"), "E005", "random"),
    (Product, CachedValue(**GOOD), "E005", "loader"),
    (Product, row(tenant="name"), "E006", "no relation"),
    (Product, row(tenant="category"), "E006", "shop.Shop"),
    (Product, row(tenant=SHARED), "E007", "approved_by"),
    (OrderLine, row(tenant=SHARED), "E007", "approved_by"),
    (Diary, row(tenant=SHARED, depends=[Product]), "E007", "shop.Product"),
    (Product, row(sensitive=True), "E008", "approved_by"),
    (User, row(tenant=SHARED), "E008", "approved_by"),
    (User.groups.through, row(tenant=SHARED), "E008", "approved_by"),
    (Permission, row(tenant=SHARED), "E008", "approved_by"),
    (Diary, row(tenant=SHARED, depends="auth.Permission"), "E008", "auth.Permission"),
    (Product, row(sensitive=True, approved_by="x", stale_if_error=True), "E009", "stale"),
    (Product, row(depends=["shop.Reviw"]), "E010", "Did you mean 'shop.Review'"),
    (Product, row(depends={"Review": "stars"}), "E010", "foreign key"),
    (Product, row(depends={"Review": "product"}), "E010", "foreign key"),
]


def test_the_projects_own_contracts_pass():
    assert problems() == []


@pytest.mark.parametrize(("model", "declaration", "check", "words"), MISTAKES)
def test_a_mistaken_declaration(model, declaration, check, words):
    register(model, declaration)
    [problem] = problems()
    assert (problem.id, problem.obj) == (f"cachecontract.{check}", model)
    assert problem.hint
    assert words in f"{problem.msg} {problem.hint}"


def test_reading_a_mistaken_contract_raises_where_checks_never_ran():
    register(Product, row(name="unapproved", sensitive=True))
    with tenant(1), pytest.raises(ImproperlyConfigured, match="E008"):
        Product.cached.unapproved.get(1)


@pytest.mark.parametrize(
    ("given", "check", "words"),
    [
        ({"CACHES": "default"}, "E020", "Did you mean 'CACHE'"),
        ({"cache": "default"}, "E020", "Did you mean 'CACHE'"),
        ({"DEFAULTS": {"maxstale": 5}}, "E020", "Did you mean 'max_stale'"),
        (["CACHE"], "E020", "dict"),
        ({"CACHE": "redis"}, "E021", "isn't in CACHES"),
        ({"DEFAULTS": 5}, "E021", "DEFAULTS"),
        ({"PROCESS_MEMORY": -1}, "E021", "positive"),
        ({"CACHE_STATUS": "no"}, "E021", "CACHE_STATUS"),
        ({"TENANT_RESOLVER": "no.such.function"}, "E021", "dotted path"),
    ],
)
def test_a_mistaken_setting(settings, given, check, words):
    settings.CACHECONTRACT = given
    [problem] = problems()
    assert problem.id == f"cachecontract.{check}"
    assert words in f"{problem.msg} {problem.hint}"


def test_a_missing_middleware(settings):
    settings.MIDDLEWARE = [path for path in settings.MIDDLEWARE if "cachecontract" not in path]
    assert [problem.id for problem in problems()] == ["cachecontract.E022"]


def test_defaults_and_other_spellings(settings):
    defaults = {"tenant": SHARED, "owner": "all", "max_stale": "7", "stale_if_error": True}
    settings.CACHECONTRACT = {"DEFAULTS": defaults, "LOAD_WAIT": timedelta(seconds=3)}
    register(Diary, CachedRow(name="plain", key="id", ttl=timedelta(seconds=10), vary="User"))
    register(User, CachedRow(name="approved", key=("username",), approved_by="security"))
    register(Shop, CachedRow(name="current", tenant="pk"))
    register(Sample, CachedList(name="future", condition=Q(datetime__gt=Now())))
    assert [problem for problem in problems() if "plain" in problem.msg] == problems() == []
    plain, user = registry.find("APP.diary.plain"), registry.find("auth.User.approved")
    assert (plain.owner, plain.max_stale, plain.ttl, plain.negative_ttl) == ("all", 7, 10, 10)
    assert (plain.stale_if_error, plain.vary) == (True, ("user",))
    assert (user.sensitive, user.stale_if_error) == (True, False)
    assert registry.find("app.Sample.future").ttl == 7
    assert conf.config().LOAD_WAIT == 3


@pytest.mark.django_db
def test_declaring_a_contract_makes_no_migration():
    assert "cache_contracts" not in ModelState.from_model(Product).options
    call_command(
        "makemigrations", "shop", "cachecontract", check=True, dry_run=True, stdout=StringIO()
    )


def test_every_check_is_documented():
    source = "".join(path.read_text() for path in (ROOT / "django_cachecontract").rglob("*.py"))
    used = set(re.findall(r'"(?:cachecontract\.)?([EW]\d{3})"', source))
    assert used == set(re.findall(r"`([EW]\d{3})`", (ROOT / "docs/checks.md").read_text()))


def test_a_test_that_changes_installed_apps_declares_nothing_twice(settings):
    settings.INSTALLED_APPS = [*settings.INSTALLED_APPS, "django.contrib.humanize"]
    with isolate_apps("tests.app"):
        pass
    assert problems() == []
