"""Columns that hide what a write changed, or what a key matches."""

import pytest

from django_cachecontract import CachedRow, register
from django_cachecontract.exceptions import InvalidContract
from tests.app.models.oddities import TERMS, Member, Weight
from tests.faults.tools import unlist_afterwards


def test_a_table_whose_first_column_is_a_float(stack):
    assert Weight.cached.by_id.get_many([1]) == {}
    Weight.objects.create(number=1, grams=1.5)
    assert Weight.cached.by_id.get(1).grams == 1.5
    Weight.objects.filter(pk=1).update(grams=2.5)
    assert Weight.cached.by_id.get(1).grams == 2.5


def find_members():
    register(Member, CachedRow(name="by_handle", **TERMS | {"key": ["handle"]}))
    try:
        found = Member.cached.by_handle.get_many(["alice", "BOB", "eve"])
    except InvalidContract as error:
        return error.check_id
    return {key: member.handle for key, member in found.items()}


@pytest.mark.stacks("sqlite-embedded", "postgres-redis")
def test_a_key_with_a_lookup_of_its_own_is_matched_or_refused(stack):
    unlist_afterwards(stack)
    Member.objects.bulk_create([Member(handle="Alice"), Member(handle="Bob")])
    expected = {"sqlite": "cachecontract.E001", "postgres": {"alice": "Alice", "BOB": "Bob"}}
    assert stack.process().call(find_members) == expected[stack.vendor]
