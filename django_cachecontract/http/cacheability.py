"""Reasons for which a page that ``edge_cache`` offered must stay private after all."""

from __future__ import annotations

from collections.abc import Sequence

from django.conf import settings
from django.db import DEFAULT_DB_ALIAS
from django.http import HttpRequest, HttpResponseBase

from ..compat.pages import known_user, used_csp_nonce, used_csrf_token
from ..reads.outcomes import Outcome
from ..reads.summary import ContractReads
from . import headers
from .conf import edge
from .usage import NO_STORE, Usage, is_personal

#: Those of RFC 9110, 15.1 that are a whole answer about the resource, and 304 in their place.
CACHEABLE_STATUSES = frozenset({200, 203, 204, 300, 301, 304, 308, 404, 410})
_REFUSALS = frozenset({"private", "no-store", "no-cache"})


def to_request(request: HttpRequest) -> str | None:
    if request.method not in ("GET", "HEAD"):
        return "method"
    if _has_credentials(request):
        return "credentials"
    if getattr(getattr(request, "session", None), "accessed", False):
        return "session"
    if used_csrf_token(request):
        return "csrf token"
    return "csp nonce" if used_csp_nonce(request) else None


def cdn_honours_vary(request: HttpRequest) -> bool:
    backend = edge().backend
    # With no backend to say which CDN it is, Cloudflare still shows itself by this header.
    return backend.honours_vary if backend else "HTTP_CF_RAY" not in request.META


def _has_credentials(request: HttpRequest) -> bool:
    given = edge()
    harmless = (settings.LANGUAGE_COOKIE_NAME, settings.CSRF_COOKIE_NAME, *given.harmless_cookies)
    return (
        any(_meta_name(header) in request.META for header in given.credential_headers)
        or any(name not in harmless for name in request.COOKIES)
        or bool(request.META.get("REMOTE_USER"))
        or bool(getattr(known_user(request), "is_authenticated", False))
    )


def _meta_name(header: str) -> str:
    # request.headers would first copy every header.
    return "HTTP_" + header.upper().replace("-", "_")


def to_response(request: HttpRequest, usage: Usage, response: HttpResponseBase) -> str | None:
    if response.status_code not in CACHEABLE_STATUSES:
        return "status"
    if not usage.is_offered(response):
        return "not the view's page"
    if response.cookies or response.has_header("Set-Cookie"):
        return "sets a cookie"
    if usage.promised is not None:
        return "stream"
    for header in (headers.CACHE_CONTROL, *headers.overrides(response)):
        if any(name in _REFUSALS for name, _ in headers.directives(response, header)):
            return "its own headers"
    varies = {name for name, _ in headers.directives(response, "Vary")} - {"", "accept-encoding"}
    return "vary" if "*" in varies or (varies and not cdn_honours_vary(request)) else None


def to_reads(usage: Usage, reads: Sequence[ContractReads]) -> str | None:
    if usage.privacy == NO_STORE:
        return "sensitive data"
    if usage.read_counter:
        return "reads a counter"
    if usage.lost_scopes:
        return "too many scopes"
    if any(is_personal(read.contract) for read in reads):
        return "per-user data"
    if _span_tenants([read for read in reads if not read.is_transparent]):
        return "several tenants"
    for read in reads:
        outcomes = {outcome for outcome, _ in read.outcomes}
        if Outcome.BYPASS in outcomes:  # Wanted fresh, switched off, or perhaps never committed.
            return "bypassed read"
        # The CDN may already have had the purge for the change, and would keep this page.
        if Outcome.STALE in outcomes or not read.is_current:
            return "stale read"
    return None


def _span_tenants(reads: Sequence[ContractReads]) -> bool:
    """A schema or a database may be a tenant's. So may the default one, if it has a twin table."""
    elsewhere = {read.contract.routed_by for read in reads if read.alias != DEFAULT_DB_ALIAS}
    places = {
        (read.alias, read.schema)
        for read in reads
        if read.per_schema or read.contract.routed_by in elsewhere
    }
    return len(places) > 1 or len({read.tenant for read in reads} - {None}) > 1
