from unittest import mock

import pytest

from django_cachecontract import tenant
from django_cachecontract.contracts import registry
from tests.harness.factories import ProductFactory


@pytest.fixture
def product():
    """A product, with its shop as the tenant. Ask for `db` or `stack` first."""
    made = ProductFactory(name="Kettle")
    with tenant(made.shop):
        yield made


@pytest.fixture(autouse=True)
def _own_functions_and_fragments():
    """Other tests list and check every contract, and must not meet these."""
    with (
        mock.patch.dict(registry._standalone),
        mock.patch.dict("django_cachecontract.functions.names._holders"),
        mock.patch.dict("django_cachecontract.templatetags.cachecontract._declared"),
    ):
        yield
    registry._forget()
