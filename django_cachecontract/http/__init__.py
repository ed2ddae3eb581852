"""Carries contracts to browsers and CDNs."""

from functools import cache

from .decorators import edge_cache
from .usage import HeadersAlreadySent

__all__ = ["HeadersAlreadySent", "edge_cache"]


@cache  # Tests that change INSTALLED_APPS make apps ready again.
def ready() -> None:
    from ..internals import pages
    from . import checks, responses  # noqa: F401

    pages.veto_page_cache(responses.forbids_page_cache)
    pages.after_all_middleware(responses.review)
