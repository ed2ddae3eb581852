"""Makes a page that ``edge_cache`` offered public, unless something speaks against it."""

from __future__ import annotations

from collections.abc import Sequence

from django.conf import settings
from django.conf.urls.i18n import is_language_prefix_patterns_used
from django.http import HttpRequest, HttpResponseBase
from django.utils.cache import patch_vary_headers
from django.utils.translation import get_language, get_language_from_path

from ..reads.binding import Access
from . import budget, headers, objections, tags
from .conf import edge
from .usage import Usage


def share(request: HttpRequest, usage: Usage, response: HttpResponseBase) -> str | None:
    """Returns the objection, if there is one. A second call can only make the page stricter."""
    accesses = usage.accesses()
    if varies := _varies_by(request, usage, accesses):
        patch_vary_headers(response, varies)
    objection = (
        usage.objection
        or objections.to_request(request)
        or objections.to_reads(usage, accesses)
        or objections.to_response(usage, response)
    )
    if objection or not accesses:  # With no contract, there is no budget to go by.
        return objection
    lifetimes = budget.lifetimes(accesses, usage.began, response)
    if lifetimes["s-maxage"] < 1:
        return "no time left"
    headers.rewrite(response, ["public", *(f"{k}={v}" for k, v in lifetimes.items())], ())
    for name in headers.overrides(response):
        del response[name]
    _tag(usage, response, accesses)
    return None


def _varies_by(request: HttpRequest, usage: Usage, accesses: Sequence[Access]) -> list[str]:
    names = list(usage.tenant_headers or ())
    # Caches key by Host, while the tenant and the page's links may follow this header.
    if "HTTP_X_FORWARDED_HOST" in request.META or (
        settings.USE_X_FORWARDED_HOST and getattr(edge().backend, "honours_vary", True)
    ):
        names.append("X-Forwarded-Host")
    by_locale = any("locale" in access.binding.contract.vary for access in accesses)
    # LocaleMiddleware obeys its cookie without saying so in Vary.
    if (by_locale or settings.LANGUAGE_COOKIE_NAME in request.COOKIES) and not _language_in_path(
        request
    ):
        names += ["Accept-Language", "Cookie"]
    return names


def _language_in_path(request: HttpRequest) -> bool:
    urlconf = getattr(request, "urlconf", settings.ROOT_URLCONF)
    prefixed, default_too = is_language_prefix_patterns_used(urlconf)
    unprefixed = None if default_too else settings.LANGUAGE_CODE
    named = get_language_from_path(request.path_info) or unprefixed
    return prefixed and str(named).lower() == str(get_language()).lower()


def _tag(usage: Usage, response: HttpResponseBase, accesses: Sequence[Access]) -> None:
    given = edge()
    header, gap = given.tag_header, given.tag_separator
    taken = len(response.get(header, "").replace(usage.tags, ""))
    found = tags.of_page(accesses, (given.max_tag_bytes - taken) // (tags.TAG_LENGTH + 1))
    usage.tags = headers.append(response, header, gap.join(found), usage.tags, gap)
