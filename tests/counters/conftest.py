import pytest

from django_cachecontract import tenant
from tests.app.models.counted import Clip
from tests.harness.factories import ShopFactory


@pytest.fixture
def clip(stack):
    """A clip, with its shop as the tenant."""
    clip = Clip.objects.create(shop=ShopFactory())
    with tenant(clip.shop_id):
        yield clip
