"""Purges still reach the pages that were tagged under an earlier SECRET_KEY."""

import time

import pytest
from django.test import override_settings

from django_cachecontract.http import edge_cache, purging, rotation
from tests.http.site import tags_of

pytestmark = pytest.mark.stacks("sqlite-embedded")


def test_purges_reach_pages_of_either_key_until_the_earlier_is_long_gone(
    site, cdn, get, monkeypatch
):
    def purged():
        cdn.server.purged.clear()
        purging.run(time_limit=600)
        return set(cdn.server.purged)

    def purged_by_a_write():
        cdn.skip_ahead(11), purged()
        site.north.save()
        return purged()

    cdn.use()
    site.serve(edge_cache(tenant_in="host")(site.view("plain")))
    earlier = tags_of(get())
    with override_settings(SECRET_KEY="rotated"):
        north, south = tags_of(get()), tags_of(get(shop="south"))
        assert not earlier & north
        first = purged()
        assert first & earlier and first & south

        later = purged_by_a_write()
        assert later & earlier and later & north and not later & south

        monkeypatch.setattr(rotation, "time", lambda: time.time() + rotation.OVERLAP + 1)
        purged_by_a_write()
        assert not purged_by_a_write() & earlier
