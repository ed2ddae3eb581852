"""A pytest plugin: a row to read, and a loader and a clock under the test's control."""

import pytest

from django_cachecontract import clock
from tests.app.models.resilience import Spare
from tests.harness.crowds import Loader, ServerLog, configure, settle
from tests.harness.factories import ShopFactory


@pytest.fixture(autouse=True)
def _own_clock(monkeypatch):
    """Undoes ``advance()``."""
    monkeypatch.setattr(clock, "now", clock.now)


@pytest.fixture
def spare(stack):
    """A row that nobody has read. No timeout fires unless the test shortens it."""
    configure(stack, REDIS_TIMEOUT=20, LOAD_WAIT=30)
    row = Spare.objects.create(shop=ShopFactory(), code="first")
    settle()
    return row


@pytest.fixture
def loader(spare):
    with Loader().installed() as controlled:
        yield controlled


@pytest.fixture
def server_log(stack, spare):
    log = ServerLog(stack)
    settle()
    log.restart()
    return log


@pytest.fixture(params=["sync", "async"])
def how(request):
    return request.param
