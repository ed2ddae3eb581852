"""Shares out what is left of the contracts' staleness bounds among the caches downstream."""

from __future__ import annotations

from collections.abc import Sequence
from math import inf

from django.http import HttpResponseBase

from .. import clock
from ..reads.scoped_cache import ScopedCache
from . import headers
from .conf import edge

#: For the response's way to the edge, which starts counting when it arrives.
TRANSIT = 0.5
_WINDOWS = {"stale-while-revalidate": "stale_while_revalidate", "stale-if-error": "stale_if_error"}


def seconds_left(scoped_caches: Sequence[ScopedCache], began: float) -> int:
    """How much longer everything that the page was built from may be served."""
    now, left, settings = clock.now(), inf, edge()
    for scoped_cache in scoped_caches:
        age = now - (began if scoped_cache.oldest == inf else scoped_cache.oldest)
        # The ttl is the bound for writers that the contract doesn't know of.
        expires = min((entry.expires for entry in list(scoped_cache.memo.values())), default=inf)
        left = min(
            left, scoped_cache.max_stale - age, scoped_cache.bound.contract.ttl, expires - now
        )
        if settings.backend and age + TRANSIT > settings.purge_again_after:
            # Both purges of a change that this page lacks may have gone ahead of it.
            left = min(left, max(settings.purge_again_after, 1 + TRANSIT))
    return max(0, int(left - TRANSIT))


def lifetimes(
    scoped_caches: Sequence[ScopedCache], began: float, response: HttpResponseBase
) -> dict[str, int]:
    """Cache-Control's lifetimes. Those that the response already has are upper limits."""
    left, asked = seconds_left(scoped_caches, began), _asked(response)
    # Nobody can purge a browser, so it gets a share only if the view asks.
    browser = min(asked.get("max-age", 0), left // 4)
    windows = dict.fromkeys(_WINDOWS, 0)  # Said outright: Varnish's own default is ten seconds.
    if not asked.keys() & {"must-revalidate", "proxy-revalidate"}:
        for directive, term in _WINDOWS.items():
            if all(getattr(scoped_cache.bound.contract, term) for scoped_cache in scoped_caches):
                windows[directive] = min(asked.get(directive, left), left // 5)
    # A window opens twice, at the edge and in the browser, and some CDNs don't pass Age on.
    shared = left - browser - 2 * max(windows.values())
    shared = min(shared, asked.get("s-maxage", asked.get("max-age", shared)))
    return {"s-maxage": shared, "max-age": browser, **windows}


def _asked(response: HttpResponseBase) -> dict[str, int]:
    found = headers.directives(response)
    for header in headers.overrides(response):
        if header == "x-accel-expires":
            found.append(("s-maxage", response[header].strip()))
        for name, value in headers.directives(response, header):
            found.append(("s-maxage" if name == "max-age" else name, value))
    asked: dict[str, int] = {}
    for name, value in found:
        # What can't be read counts as stale (RFC 9111, 4.2.1).
        seconds = int(value[:18]) if value.isdecimal() else 0
        asked[name] = min(seconds, asked.get(name, seconds))
    return asked
