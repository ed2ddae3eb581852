"""Carries contracts to browsers and CDNs."""

from functools import cache


@cache  # Tests that change INSTALLED_APPS make apps ready again.
def ready() -> None:
    from ..internals import pages
    from . import responses

    pages.veto_page_cache(responses.forbids_page_cache)
    pages.after_all_middleware(responses.review)
