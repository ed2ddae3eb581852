"""Queries that only PostgreSQL has."""

import pytest
from django.contrib.postgres.search import SearchHeadline, SearchQuery, SearchVector
from django.db import connection

from django_cachecontract import cached_queries
from tests.app.models.debates import Debate
from tests.queries.conftest import is_cached

pytestmark = pytest.mark.stacks("postgres-embedded")


def search(config):
    found = Debate.objects.alias(text=SearchVector("title", config=config))
    return [each.title for each in found.filter(text=SearchQuery("firsts", config=config))]


def headlines():
    query = SearchQuery("first", config="english")
    return list(Debate.objects.values_list(SearchHeadline("title", query), flat=True)[:1])


def test_text_search_is_cached_only_if_it_names_its_language(data, caplog):
    assert is_cached(lambda: search("english"))
    with cached_queries():
        assert (search("english"), search("simple")) == (["First"], [])
    Debate.objects.filter(pk=data.second.pk).update(title="Firsts")
    with cached_queries():
        assert (search("english"), search("simple")) == (["First", "Firsts"], ["Firsts"])

    try:
        for language, expected in [("english", ["First", "Firsts"]), ("simple", ["Firsts"])]:
            connection.cursor().execute(f"SET default_text_search_config = '{language}'")
            with cached_queries():
                assert search(None) == expected
    finally:
        connection.cursor().execute("RESET default_text_search_config")

    assert not is_cached(headlines)
    assert not [record for record in caplog.records if record.levelname == "ERROR"]
