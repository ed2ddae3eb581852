"""Shares out what is left of the contracts' staleness bounds among the caches downstream."""

from __future__ import annotations

from collections.abc import Sequence
from math import inf

from django.http import HttpResponseBase

from .. import clock
from ..reads.summary import ContractReads
from . import headers
from .conf import edge

#: For the response's way to the edge, which starts counting when it arrives.
TRANSIT = 0.5
_WINDOWS = {"stale-while-revalidate": "stale_while_revalidate", "stale-if-error": "stale_if_error"}


def seconds_left(reads: Sequence[ContractReads], began: float) -> int:
    """How much longer everything that the page was built from may be served."""
    now, left, settings = clock.now(), inf, edge()
    for read in reads:
        age = now - (began if read.oldest == inf else read.oldest)
        # The ttl is the bound for writers that the contract doesn't know of.
        left = min(left, read.max_stale - age, read.ttl, read.expires - now)
        if settings.backend and age + TRANSIT > settings.purge_again_after:
            # The CDN may already have had both purges for a change that this page doesn't show.
            left = min(left, max(settings.purge_again_after, 1 + TRANSIT))
    return max(0, int(left - TRANSIT))


def lifetimes(
    reads: Sequence[ContractReads], began: float, response: HttpResponseBase
) -> dict[str, int]:
    """Cache-Control's lifetimes. Those that the response already has are upper limits."""
    left, asked = seconds_left(reads, began), _asked(response)
    # Nobody can purge a browser, so it gets a share only if the view asks.
    browser = min(asked.get("max-age", 0), left // 4)
    windows = dict.fromkeys(_WINDOWS, 0)  # Said outright: Varnish's own default is ten seconds.
    if not asked.keys() & {"must-revalidate", "proxy-revalidate"}:
        for directive, term in _WINDOWS.items():
            if all(getattr(read.contract, term) for read in reads):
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
