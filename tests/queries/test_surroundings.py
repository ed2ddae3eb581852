"""Code that takes part in building a query may consult anything, and may leave no trace in it."""

from unittest import mock

import pytest
from django.db import models, transaction
from django.db.models.fields.json import KeyTextTransform
from django.test import override_settings
from django.test.utils import register_lookup
from django.utils import translation

from django_cachecontract import cached_queries
from tests.app.models.debates import Chamber, Debate, Keyword
from tests.queries.conftest import is_cached

pytestmark = pytest.mark.stacks("sqlite-embedded")


class Translated(KeyTextTransform):
    lookup_name = "translated"

    def __init__(self, *args):
        super().__init__(translation.get_language(), *args)


def assert_follows_the_language(data):
    Debate.objects.filter(pk=data.first.pk).update(details={"en": "x", "de": "y"})
    Debate.objects.filter(pk=data.second.pk).update(details={"en": "y", "de": "x"})
    for language, expected in [("en", data.first), ("de", data.second)] * 2:
        with translation.override(language), cached_queries():
            assert data.north.debates.order_by("details__translated")[0] == expected
            assert Debate.objects.get(details__translated__startswith="x") == expected


def test_a_transform_whose_constructor_asks_for_the_language(data):
    with register_lookup(models.JSONField, Translated):
        assert_follows_the_language(data)


def test_a_field_that_chooses_its_transform_by_the_language(data):
    def get_transform(self, name):
        return lambda column: KeyTextTransform(translation.get_language(), column)

    with mock.patch.object(models.JSONField, "get_transform", get_transform):
        assert_follows_the_language(data)


@pytest.mark.parametrize(
    "look_up",
    [
        lambda: Keyword.objects.values_list("pk", flat=True).first(),
        lambda: Debate.objects.first(),
        lambda: Debate.objects.count(),
    ],
)
def test_a_query_made_while_a_get_is_built_is_not_taken_for_it(data, look_up):
    def get_prep_value(value):
        look_up()
        return value

    with mock.patch.object(Debate._meta.get_field("title"), "get_prep_value", get_prep_value):
        for _ in range(3):
            with cached_queries():
                assert Debate.objects.get(title="Second") == data.second


class ReadOnlyArchive:
    """Its tables are only in the other database, and nothing writes them."""

    def db_for_read(self, model, **hints):
        return "archive" if model is Chamber else None

    def allow_migrate(self, db, app_label, model_name=None, **hints):
        return db == "archive" if model_name == "chamber" else None


def test_a_read_only_database_is_not_taken_for_a_replica(stack, data):
    stack.connect("archive", database="other")
    with override_settings(DATABASE_ROUTERS=[ReadOnlyArchive()]):
        for _ in range(3):
            with cached_queries():
                assert Chamber.objects.count() == 0


def test_an_inner_block_does_not_undo_an_atomic_block(data):
    @cached_queries()
    def helper():
        return Debate.objects.count()

    assert is_cached(helper)
    assert not is_cached(transaction.atomic(helper))
