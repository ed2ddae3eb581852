from __future__ import annotations

from collections.abc import Sequence
from urllib.request import Request

from ...contracts.contract import as_tuple
from .base import Backend, PurgeFailed
from .calls import clean_timeout, clean_url, send


class Varnish(Backend):
    """Varnish with the xkey module and ``varnish.vcl``. ``urls`` are its purge listeners."""

    # The tags go in one header, and Varnish takes 8 kB.
    batch_size = 256

    def __init__(self, *, urls: str | Sequence[str], timeout: float = 5) -> None:
        self.urls = [clean_url("each of urls", url) for url in as_tuple(urls)]
        self.timeout = clean_timeout(timeout)
        if not self.urls:
            raise ValueError("urls is empty")

    def purge(self, tags: Sequence[str]) -> None:
        failures = []
        for url in self.urls:  # One that is down doesn't keep the others from their turn.
            try:
                self._purge(url, tags)
            except PurgeFailed as failure:
                failures.append(failure)
        if failures:
            raise failures[0]

    def _purge(self, url: str, tags: Sequence[str]) -> None:
        request = Request(url, method="PURGE", headers={"Purge-Tags": " ".join(tags)})
        reply = send(request, self.timeout, direct=True)
        # Without the VCL, Varnish passes the request on, and a view may well answer 200.
        if reply.status != 200 or "Purged" not in reply.headers:
            raise reply.failure(url, "Is that its purge listener, and is varnish.vcl included?")
