"""Makes a page that ``edge_cache`` offered public, unless something speaks against it."""

from __future__ import annotations

from collections.abc import Sequence

from django.conf import settings
from django.conf.urls.i18n import is_language_prefix_patterns_used
from django.http import HttpRequest, HttpResponseBase
from django.utils.cache import patch_vary_headers
from django.utils.translation import get_language, get_language_from_path

from ..reads.summary import ContractReads
from . import budget, cacheability, headers, tags
from .conf import edge
from .usage import Usage


def share(request: HttpRequest, usage: Usage, response: HttpResponseBase) -> str | None:
    """Returns the objection, if there is one. A second call can only make the page stricter."""
    reads = usage.reads()
    if varies := _varies_by(request, usage, reads):
        patch_vary_headers(response, varies)
    if usage.offered and response.status_code == 304 and usage.is_offered(response):
        for name in headers.overrides(usage.offered):  # Django leaves them out of a 304.
            response.setdefault(name, usage.offered[name])
    objection = (
        usage.objection
        or cacheability.to_request(request)
        or cacheability.to_reads(usage, reads)
        or cacheability.to_response(request, usage, response)
    )
    if not reads:  # With no contract, there is no budget to go by.
        return objection
    lifetimes = budget.lifetimes(reads, usage.began, response)
    if objection or lifetimes["s-maxage"] < 1:
        headers.limit_browser(response, lifetimes)
        return objection or "no time left"
    headers.make_public(response, lifetimes)
    _tag(usage, response, reads)
    return None


def _varies_by(request: HttpRequest, usage: Usage, reads: Sequence[ContractReads]) -> list[str]:
    names = list(usage.tenant_headers or ())
    if _varies_by_forwarded_host(request):
        names.append("X-Forwarded-Host")
    by_locale = any("locale" in read.contract.vary for read in reads)
    # LocaleMiddleware obeys its cookie without saying so in Vary.
    if (by_locale or settings.LANGUAGE_COOKIE_NAME in request.COOKIES) and not _language_in_path(
        request
    ):
        names += ["Accept-Language", "Cookie"]
    return names


def _varies_by_forwarded_host(request: HttpRequest) -> bool:
    """Caches key by Host, while the tenant and the page's links may follow this header."""
    forwarded = request.META.get("HTTP_X_FORWARDED_HOST")
    if cacheability.cdn_honours_vary(request):
        return forwarded is not None or bool(settings.USE_X_FORWARDED_HOST)
    # Here Vary makes the page private, and many proxies copy Host into this header every time.
    return forwarded not in (None, request.META.get("HTTP_HOST"))


def _language_in_path(request: HttpRequest) -> bool:
    urlconf = getattr(request, "urlconf", settings.ROOT_URLCONF)
    prefixed, default_too = is_language_prefix_patterns_used(urlconf)
    unprefixed = None if default_too else settings.LANGUAGE_CODE
    named = get_language_from_path(request.path_info) or unprefixed
    return prefixed and str(named).lower() == str(get_language()).lower()


def _tag(usage: Usage, response: HttpResponseBase, reads: Sequence[ContractReads]) -> None:
    given = edge()
    header, gap = given.tag_header, given.tag_separator
    taken = len(response.get(header, "").replace(usage.tags, ""))
    found = tags.of_page(reads, (given.max_tag_bytes - taken) // (tags.TAG_LENGTH + 1))
    usage.tags = headers.append(response, header, gap.join(found), usage.tags, gap)
