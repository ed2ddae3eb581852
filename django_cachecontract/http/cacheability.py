"""Reasons for which a page that ``edge_cache`` offered must stay private after all."""

from __future__ import annotations

from collections.abc import Sequence

from django.conf import settings
from django.db import DEFAULT_DB_ALIAS
from django.http import HttpRequest, HttpResponseBase

from ..compat.pages import known_user, used_csp_nonce, used_csrf_token
from ..reads.scoped_cache import ScopedCache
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


def to_reads(usage: Usage, scoped_caches: Sequence[ScopedCache]) -> str | None:
    if usage.privacy == NO_STORE:
        return "sensitive data"
    if usage.lost_scopes:
        return "too many scopes"
    if any(is_personal(scoped_cache.bound.contract) for scoped_cache in scoped_caches):
        return "per-user data"
    if _span_tenants(scoped_caches):
        return "several tenants"
    for scoped_cache in scoped_caches:
        outcomes = {outcome for outcome, _ in scoped_cache.outcomes or ()}
        if "bypass" in outcomes:  # Wanted fresh, switched off, or perhaps never committed.
            return "bypassed read"
        # Its purge may have been and gone.
        if "stale" in outcomes or not all(
            map(scoped_cache.holds, list(scoped_cache.memo.values()))
        ):
            return "stale read"
    return None


def _span_tenants(scoped_caches: Sequence[ScopedCache]) -> bool:
    """A schema or a database may be a tenant's. So may the default one, if it has a twin table."""
    bound_contracts = {scoped_cache.bound for scoped_cache in scoped_caches}
    elsewhere = {
        b.contract.routed_by for b in bound_contracts if b.database.alias != DEFAULT_DB_ALIAS
    }
    places = {
        (bound.database.alias, bound.schema)
        for bound in bound_contracts
        if bound.per_schema or bound.contract.routed_by in elsewhere
    }
    return (
        len(places) > 1 or len({scoped_cache.tenant for scoped_cache in scoped_caches} - {None}) > 1
    )
