"""A writer makes its keys in bulk and a reader singly, so the two ways must agree."""

import pytest

from django_cachecontract.planning.changes import Change
from django_cachecontract.planning.dependency_keys import digest_of, digests_of
from django_cachecontract.planning.watches import Watch, by_table

AWKWARD = ["", "1", None, "it's", "\"'", "100%a", "\\", "é\N{SNOWMAN}\U0001f600", "\ud800", "\0\n"]


@pytest.mark.parametrize("first", ["0123abcd", "%s'é"])
def test_keys_made_in_bulk_are_those_made_singly(first):
    rows = [(), *zip(AWKWARD), *zip(AWKWARD, reversed(AWKWARD), strict=True), AWKWARD, ()]
    assert digests_of(first, rows) == [digest_of(first, *row) for row in rows]


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        (("shop", "flag"), [("7", "1"), ("8", None)]),
        (("flag",), [("1",), (None,)]),
        (("shop", "unreported"), [("7",), ("8",)]),
        (("unreported", "shop"), [()]),
    ],
)
def test_a_watch_gets_as_much_of_each_row_as_is_known(columns, expected):
    watch = Watch("t", columns)
    change = Change("t", "DELETE", ("flag", "id", "shop"), ((True, 1, 7), (None, 2, 8)))
    assert change.affected_keys(by_table([watch])) == set(map(watch.key, expected))
