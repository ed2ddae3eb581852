from unittest import mock

import pytest

from django_cachecontract import SHARED, CachedRow, register
from django_cachecontract.contracts import registry
from tests.app.models.catalog import Diary, Item, ItemProxy


@pytest.mark.parametrize("kind", [list, set])
def test_register_takes_a_list_as_meta_does(db, monkeypatch, kind):
    terms = {"key": ["pk"], "tenant": SHARED, "owner": "tests", "max_stale": 5}
    monkeypatch.setattr(Diary, "cached", None, raising=False)
    with mock.patch.dict(registry._declared):
        register(Diary, kind([CachedRow(name="one", **terms), CachedRow(name="two", **terms)]))
        assert dir(Diary.cached) == ["one", "two"]


def test_a_proxy_may_declare_its_parents_contract_afresh():
    declared = {}
    with mock.patch.dict(registry._declared, clear=True):
        for model in (Item, ItemProxy):
            declared[model] = CachedRow(name="same", key=["pk"])
            register(model, declared[model])
        assert {model: registry.declared_for(model)["same"] for model in declared} == declared
