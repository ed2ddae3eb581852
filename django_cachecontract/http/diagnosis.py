"""``Cache-Status`` (RFC 9211) and ``Server-Timing``. They hold no key, tenant or contract."""

from __future__ import annotations

from django.conf import settings
from django.http import HttpResponseBase

from ..conf import config
from ..reads.outcomes import Outcome, Reason
from .headers import append
from .usage import Usage

NAME = "cachecontract"


def is_wanted() -> bool:
    wanted = config().CACHE_STATUS
    return bool(settings.DEBUG if wanted is None else wanted)


def describe(usage: Usage, response: HttpResponseBase) -> None:
    # Outside edge_cache, cached queries leave a response exactly as it was.
    is_offered = usage.tenant_headers is not None
    if not (reads := [read for read in usage.reads() if is_offered or not read.is_transparent]):
        return
    verdict, detail = _verdict({each for read in reads for each in read.outcomes})
    status = f'{NAME}; {verdict}; detail="{detail}"' if detail else f"{NAME}; {verdict}"
    usage.cache_status = append(response, "Cache-Status", status, usage.cache_status)
    millis = sum(read.seconds for read in reads) * 1000
    timing = f'{NAME};dur={millis:.2f};desc="{verdict}"'
    if usage.objection:
        timing += f', {NAME}-private;desc="{usage.objection}"'
    usage.server_timing = append(response, "Server-Timing", timing, usage.server_timing)


def _verdict(outcomes: set[tuple[Outcome, Reason | None]]) -> tuple[str, str]:
    """The read that went furthest speaks for the page."""
    for kind, verdict in (("bypass", "fwd=bypass"), ("miss", "fwd=miss"), ("stale", "hit")):
        if reasons := {str(reason) for outcome, reason in outcomes if outcome == kind}:
            if kind == "stale":
                # Only after an error has this request been to the database.
                return "fwd=stale" if "error" in reasons else "hit", "served stale"
            if kind == "miss" and reasons <= {"expired", "invalidated", "refreshed early"}:
                verdict = "fwd=stale"
            return verdict, "/".join(sorted(reasons))
    return "hit", ""
