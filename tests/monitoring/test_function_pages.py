"""A cached function on the dashboard."""

import pytest

from django_cachecontract import SHARED, cached
from tests.adoption.conftest import _own_functions_and_fragments  # noqa: F401
from tests.monitoring.helpers import OVERVIEW, add_sample
from tests.monitoring.test_admin import text_of

pytestmark = pytest.mark.stacks("sqlite-redis")
LABEL = "tests.on_the_dashboard"
PAGE = f"{OVERVIEW}contract/{LABEL}/"


def answer():
    return 42


@pytest.fixture(autouse=True)
def function(stack, _own_functions_and_fragments):  # noqa: F811
    cached(name=LABEL, tenant=SHARED, owner="tests", max_stale=5)(answer)


def test_the_page_names_the_models_that_nothing_watches(operator):
    assert "nothing watches" not in text_of(operator.get(PAGE))
    add_sample({"unwatched:app.Ferry": 2, "unwatched:app.Diary": 1}, label=LABEL)
    assert "Add these models to its depends: app.Diary, app.Ferry." in text_of(operator.get(PAGE))


def test_the_page_does_not_say_that_no_write_invalidates_it(operator):
    page = text_of(operator.get(PAGE))
    assert "Invalidated by writes to what it was seen to read" in page
    assert "No writes in this period" not in page and "Writes that invalidate it" not in page
