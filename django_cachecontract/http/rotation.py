"""Purges the pages that were tagged under an earlier ``SECRET_KEY``.

Tags are keyed with ``SECRET_KEY``, so after a rotation the purger can't work out an earlier page's
tags. But every page also has the *catch-all* tag, which is no secret, so the purger remembers it.
An earlier catch-all goes with every purge, because processes that haven't been restarted yet go on
making pages under the earlier key.
"""

from __future__ import annotations

from collections.abc import Sequence
from time import time

from ..planning.dependency_keys import EVERYTHING
from .backends import Backend
from .tags import tag

#: Seconds for which a process may still be running with the earlier key.
OVERLAP = 24 * 3600
IN_USE = 0

#: Each catch-all tag, with the Unix time at which it was replaced, or ``IN_USE``.
CatchAlls = dict[str, float]


def note_key(catch_alls: CatchAlls) -> bool:
    """Record the key in use. If it is a new one, the caller must purge everything.

    Web processes may have had the new key first, and no purge has reached their pages.
    """
    current = tag(EVERYTHING)
    if catch_alls.get(current) == IN_USE:
        return False
    is_rotation = bool(catch_alls)
    for earlier, replaced in catch_alls.items():
        catch_alls[earlier] = replaced or time()
    catch_alls[current] = IN_USE
    return is_rotation


def purge(backend: Backend, tags: Sequence[str], catch_alls: CatchAlls) -> None:
    """Purge these tags, and every page of an earlier key."""
    earlier = [each for each, replaced in catch_alls.items() if replaced != IN_USE]
    everything = [*tags, *earlier]
    for start in range(0, len(everything), backend.batch_size):
        backend.purge(everything[start : start + backend.batch_size])
    for each in earlier:
        if time() - catch_alls[each] > OVERLAP:
            del catch_alls[each]
