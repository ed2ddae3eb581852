"""Gives a response the headers that its request's reads call for."""

from __future__ import annotations

from django.http import FileResponse, HttpRequest, HttpResponseBase, StreamingHttpResponse

from . import diagnosis, headers, sharing, streams
from .usage import ANYONE, NO_STORE, PRIVATE, Usage


def finish(request: HttpRequest, usage: Usage, response: HttpResponseBase) -> None:
    """The middleware's turn, inside the scope."""
    # A file's bytes read nothing, and wrapping them would keep the server from using sendfile().
    if isinstance(response, StreamingHttpResponse) and not getattr(
        response, "file_to_stream", None
    ):
        streams.keep_context(response)
        usage.promised = ANYONE
        if not isinstance(response, FileResponse):
            usage.privacy = max(usage.privacy, PRIVATE)
    _set_headers(request, usage, response)


def review(request: HttpRequest, response: HttpResponseBase) -> None:
    """The last word, after every middleware."""
    if usage := Usage.of(request):
        _set_headers(request, usage, response)
        usage.release()


def forbids_page_cache(request: HttpRequest) -> bool:
    """Django's page cache can't be purged, so it doesn't get public pages either."""
    usage = Usage.of(request)
    return usage is not None and (usage.privacy > ANYONE or usage.tenant_headers is not None)


def _set_headers(request: HttpRequest, usage: Usage, response: HttpResponseBase) -> None:
    if usage.tenant_headers is not None:
        usage.objection = sharing.share(request, usage, response)
    if usage.objection or (usage.privacy and not usage.tags):  # Only a public page has tags.
        headers.make_private(response, no_store=usage.privacy == NO_STORE)
    if usage.scopes and diagnosis.is_wanted():
        diagnosis.describe(usage, response)
    if usage.promised is not None:
        private = ("private", "") in headers.directives(response)
        usage.promised = NO_STORE if headers.is_no_store(response) else PRIVATE * private
