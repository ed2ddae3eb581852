"""Carries contracts to browsers and CDNs."""

from functools import cache

from .decorators import edge_cache
from .usage import HeadersAlreadySent

__all__ = ["HeadersAlreadySent", "edge_cache"]


@cache  # Tests that change INSTALLED_APPS make apps ready again.
def ready() -> None:
    from ..internals import pages
    from ..middleware import begin_visit
    from . import checks, responses  # noqa: F401

    pages.veto_page_cache(responses.forbids_page_cache)
    pages.around_all_middleware(begin_visit, responses.review)
