"""A contract gives what its manager's queryset gives, and holds only what it is asked to."""

from itertools import count

import django
import pytest
from django.db import connection
from django.db.models import F
from django.utils import translation
from django_scopes import ScopeError, scopes_disabled
from django_scopes import scope as django_scope

from django_cachecontract import SHARED, CachedRow, InvalidKey, bypass, tenant
from django_cachecontract.contracts import registry
from django_cachecontract.contracts.model_contract import ModelContract
from django_cachecontract.exceptions import InvalidContract
from django_cachecontract.planning.plans import plan_for
from django_cachecontract.shortcuts import prefetch_cached
from django_cachecontract.testing import assert_hits, check_contract
from tests.app.models.managed import TERMS, Ferry, Folder, Phrase, Sailor, Sheet, Vessel

pytestmark = pytest.mark.django_db


def test_rows_come_back_as_the_base_manager_makes_them():
    ferry, plain = Ferry.objects.create(), Vessel.objects.create()
    sailor = Sailor.objects.create(vessel_id=ferry.pk)
    for seats in (2, 3):
        Ferry.objects.update(seats=seats)
        assert Vessel.cached.by_id.get(ferry.pk).seats == seats
        with assert_hits(1):
            assert Vessel.cached.by_id.get(ferry.pk).seats == seats
    [filled] = prefetch_cached(Sailor.objects.all(), "vessel", Vessel.cached.by_id)
    assert type(filled.vessel) is type(sailor.vessel) is Ferry
    keys, expected = [ferry.pk, plain.pk, 0], {ferry.pk: ferry, plain.pk: plain}
    assert Vessel.cached.by_id.get_many(keys) == expected
    with bypass():
        assert Vessel.cached.by_id.get_many(keys) == expected


def test_a_managers_prefetches_are_cached_and_followed(django_assert_num_queries):
    vessel = Vessel.objects.create()
    for size in (1, 2):
        Sailor.objects.create(vessel=vessel)
        Vessel.cached.crewed.get()
        with django_assert_num_queries(0):
            assert [len(each.crew.all()) for each in Vessel.cached.crewed.get()] == [size]


if django.VERSION >= (6, 1):

    def test_a_managers_fetch_mode_is_kept():
        for _ in range(3):
            Sailor.objects.create(vessel=Vessel.objects.create())
        for _ in range(2):
            first, *others = Sailor.cached.all.get()
            assert first.vessel
            assert all(map(Sailor.vessel.is_cached, others))


def test_translated_keys_and_orders_follow_the_language():
    one = Phrase.objects.create(word="a", word_ar="b")
    two = Phrase.objects.create(word="b", word_ar="a")
    for language, order in [("en", [one, two]), ("ar", [two, one])] * 2:
        with translation.override(language):
            assert Phrase.cached.sorted.get() == order
            assert Phrase.cached.by_word.get("a") == order[0]
    assert Phrase.cached.by_id.contract.vary == ()
    Phrase.objects.filter(pk=two.pk).update(word_ar="c")
    with translation.override("ar"):
        assert Phrase.cached.by_word.get_many(["a", "c"]) == {"c": two}


@pytest.fixture
def sheet():
    with scopes_disabled():
        return Sheet.objects.create(folder=Folder.objects.create(shop_number=1, code="a"))


def test_a_deferred_column_is_neither_held_nor_followed(sheet):
    with tenant(1), scopes_disabled():
        Folder.cached.by_code.get("a"), Sheet.cached.in_folder.get(sheet.folder)
        for model in (Folder, Sheet):
            model.objects.update(views=F("views") + 1)
        with assert_hits(2):
            folder, [held] = (
                Folder.cached.by_code.get("a"),
                Sheet.cached.in_folder.get(sheet.folder),
            )
        for each in (folder, held, held.folder):
            assert each.get_deferred_fields() == {"views"}
            assert each.views == 1
        Folder.objects.update(code="b")
        assert Sheet.cached.in_folder.get(sheet.folder)[0].folder.code == "b"


@pytest.mark.parametrize("column", ["pk", "folder", "folder__code__x", "viewz", "folder__id"])
def test_what_cannot_be_deferred(column):
    declared = CachedRow(name="x", key="pk", select_related="folder", defer=column, **TERMS)
    with pytest.raises(InvalidContract, match="E001"):
        ModelContract(Sheet, declared)


def test_a_plain_column_keeps_tenants_apart(sheet):
    numbers = count(10)

    def folder():
        return Folder.objects.create(shop_number=next(numbers), code=f"code {next(numbers)}")

    assert "move Folder to another tenant" in check_contract(Folder.cached.by_code, folder)
    with scopes_disabled():
        steps = check_contract(
            Sheet.cached.in_folder, lambda: Sheet.objects.create(folder=folder())
        )
    assert "move Folder to another tenant" in steps
    with tenant("1"):
        assert Folder.cached.by_code.get("a") == sheet.folder
    assert registry.holds_tenant_rows(Sheet)
    assert not registry.holds_tenant_rows(Vessel)


def test_a_plain_column_needs_no_tenant_model(sheet, monkeypatch, request):
    request.addfinalizer(registry.note_change)
    monkeypatch.setattr(registry, "_declared", {Folder: registry._declared[Folder]})
    registry.note_change()
    assert registry.tenant_model() is None
    assert registry.tenant_id(" 1") == 1
    with pytest.raises(InvalidKey):
        registry.tenant_id("one")
    registry.add(
        Sheet, [CachedRow(name="x", key="pk", **TERMS | {"tenant": SHARED})], name_is_free=True
    )
    assert [mistake.check_id for _, mistake in registry.mistakes()] == ["cachecontract.E007"]


def test_prefetching_follows_a_scoped_manager(sheet, django_assert_num_queries):
    def filled():
        return prefetch_cached(Folder.objects.all(), "sheet_set", Sheet.cached.in_folder)[0]

    with tenant(1):
        for scoped in (django_scope(shop=1), scopes_disabled()):
            with scoped:
                folder = filled()
                with django_assert_num_queries(0):
                    assert list(folder.sheet_set.all()) == [sheet]
        with django_scope(shop=2):
            assert list(filled().sheet_set.all()) == []
        with pytest.raises(ScopeError):
            filled()


def test_every_contracts_own_keys_are_the_planners():
    for contract in registry.of_kind(ModelContract).values():
        if contract.has_entries and not contract.is_computed:
            plan, values = plan_for(contract, connection), [*range(1 + len(contract.key_fields))]
            expected = plan.planned.keys_before(plan.query.sql.bind(values)) + plan.declared_keys
            assert set(plan.keys_before(values)) == set(expected), contract
