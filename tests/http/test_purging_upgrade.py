"""The purger beside the last release, which stores the same row."""

import pytest

from django_cachecontract.models.edge import EdgeQueue
from tests.http.test_purging import announce


def purge_as_released():
    from django_cachecontract.http import purging

    return purging.run()


@pytest.mark.stacks("postgres-redis")
def test_each_release_goes_on_from_the_others_queue(site, cdn, stack):
    site.configure(TENANT_RESOLVER=None, EDGE=cdn.server.settings() | {"PURGE_AGAIN_AFTER": 9999})
    released = stack.released_process()
    cdn.server.replies.append((503, {}, b""))
    assert released.call(purge_as_released) == 0
    assert len(EdgeQueue.objects.get().waiting) == 1
    cdn.skip_ahead(2)
    assert len(cdn.purged()) == 1

    EdgeQueue.objects.update(retry_at=0)
    announce(b"12345678")
    assert released.call(purge_as_released) >= 1
    assert not cdn.purged()
