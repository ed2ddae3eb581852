"""Which models ``CACHECONTRACT["QUERIES"]`` and ``CachedQueries`` cover, and on what terms."""

from unittest import mock

import pytest
from django.contrib.auth.models import Group, Permission, User
from django.contrib.contenttypes.models import ContentType
from django.contrib.sessions.models import Session

from django_cachecontract import SHARED, CachedRow, cached, conf, register
from django_cachecontract.contracts import registry
from django_cachecontract.contracts.declarations import CachedQueries
from django_cachecontract.contracts.sensitivity import credentials
from django_cachecontract.models import Outbox
from testproject.shop.models import Category, OrderLine, Product, Shop

DEFAULTS = {"owner": "web", "max_stale": 30}


@pytest.fixture
def declare(settings):
    """Sets QUERIES in a project that has no other contracts."""

    def declare(queries, **others):
        given = {"TENANT_MODEL": "shop.Shop", "DEFAULTS": DEFAULTS, "QUERIES": queries}
        settings.CACHECONTRACT = given | others

    with (
        mock.patch.dict(registry._declared, clear=True),
        mock.patch.dict(registry._standalone, clear=True),
    ):
        yield declare
    conf.reset()


def terms(model):
    [contract] = registry.query_contracts()[model]
    return contract


def mistakes():
    return [str(mistake) for _, mistake in registry.mistakes()]


def test_the_most_specific_entry_wins_and_a_declaration_beats_them_all(declare):
    declare(
        {
            "SHOP.product": {"max_stale": 1},
            "shop.*": {"max_stale": 2},
            "*": {},
            "shop.Category": None,
            "shop.OrderLine": None,
        }
    )
    register(OrderLine, CachedQueries(max_stale=3))
    assert mistakes() == []
    bounds = [terms(model).max_stale for model in (Product, Shop, OrderLine, ContentType)]
    assert bounds == [1, 2, 3, 30]
    assert Category not in registry.query_contracts()
    assert registry.policy().skipped[Category] == "'shop.Category' leaves it out."
    assert registry.find("shop.Product.queries") is terms(Product)


def test_the_tenant_is_the_shortest_path_of_foreign_keys(declare):
    declare({"*": {}})
    assert [terms(model).tenant for model in (Shop, Product, ContentType)] == ["pk", "shop", SHARED]
    assert terms(OrderLine).tenant == "order__shop"


def test_a_contract_that_names_a_tenant_stands_in_for_the_setting(declare):
    declare({"shop.*": {}, "shop.Product": {"tenant": "shop"}}, TENANT_MODEL=None)
    assert terms(OrderLine).tenant == "order__shop"


def test_a_wildcard_skips_what_decides_access_unless_approved(declare):
    declare({"*": {}})
    assert mistakes() == []
    skipped = registry.policy().skipped
    assert {User, Group, Permission, Session, Outbox} <= skipped.keys()
    assert not skipped.keys() & registry.query_contracts().keys()
    assert "approved_by" in skipped[User]

    declare({"*": {"approved_by": "security"}})
    assert terms(User).sensitive
    assert {Session, Outbox} <= registry.policy().skipped.keys()


@pytest.mark.parametrize(
    ("column", "is_credential"), [("reset_token", True), ("Secret", True), ("secretary", False)]
)
def test_a_column_named_for_a_credential(column, is_credential):
    with mock.patch.object(Category._meta.get_field("name"), "db_column", column):
        assert bool(credentials(Category)) is is_credential


def test_an_automatic_table_counts_when_both_its_ends_do(declare):
    approved, through = {"approved_by": "security"}, User.groups.through
    declare({"auth.User": approved})
    assert through not in registry.query_contracts()
    declare({"auth.User": approved, "auth.Group": approved})
    assert registry.query_contracts()[through] == (terms(User), terms(Group))
    declare({"auth.*": approved, "auth.User_groups": None})
    assert through not in registry.query_contracts()


def test_queries_are_never_made_stale_by_defaults(declare):
    relaxed = {"stale_if_error": True, "stale_while_revalidate": True, "check_every": 60}
    declare({"shop.*": {}}, DEFAULTS=DEFAULTS | relaxed | {"vary": "user"})
    register(Product, CachedRow(name="row", key="pk", tenant="shop"))
    queries, row = terms(Product), registry.find("shop.Product.row")
    assert not any(getattr(queries, name) for name in [*relaxed, "vary"])
    assert (row.stale_if_error, row.check_every, row.vary) == (True, 30, ("user",))


@pytest.mark.parametrize(
    ("queries", "others", "words"),
    [
        ({"shop.Prodct": None}, {}, "Did you mean 'shop.Product'"),
        ({"shopp.*": None}, {}, "Did you mean 'shop.*'"),
        ({"shop.Product": 5}, {}, "dict of terms"),
        ({"shop.Product": {"maxstale": 5}}, {}, "Did you mean 'max_stale'"),
        ({"shop.Product": {}, "shop.product": None}, {}, "same models"),
        ({"shop.Product": {"tenant": "SHARED"}}, {}, "E007"),
        ({"shop.Product": {"check_every": 31}}, {}, "above its max_stale"),
        ({"auth.User": {}}, {}, "E008"),
        ({"sessions.Session": {}}, {}, "E008"),
        ({"auth.User": {"approved_by": "x", "check_every": 1}}, {}, "E009"),
        ({"cachecontract.Outbox": {}}, {}, "own tables"),
        ({"shop.Product": {}}, {"TENANT_MODEL": "shop.Shp"}, "Did you mean 'shop.Shop'"),
    ],
)
def test_a_mistaken_entry_is_named_and_caches_nothing(declare, queries, others, words):
    declare(queries, **others)
    [mistake] = mistakes()
    assert words in mistake
    assert not registry.query_contracts()


def late():
    return 1


def test_a_late_declaration_rebuilds_no_other_contract(declare):
    declare({"shop.*": {}})
    register(Product, CachedRow(name="row", key="pk", tenant="shop"))
    before = registry.contracts()
    register(Category, CachedRow(name="late", key="pk", tenant="shop"))
    cached(tenant=SHARED)(late)
    assert len(registry.contracts()) == len(before) + 2
    assert all(registry.find(label) is contract for label, contract in before.items())
