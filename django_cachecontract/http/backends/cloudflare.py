from __future__ import annotations

import json
from collections.abc import Sequence
from contextlib import suppress
from urllib.request import Request

from .base import Backend
from .calls import clean_timeout, clean_url, clean_word, send


class Cloudflare(Backend):
    """Purges by cache tag. The token needs the Cache Purge permission."""

    batch_size = 100
    tag_header = "Cache-Tag"
    honours_vary = False

    def __init__(
        self,
        *,
        zone_id: str,
        token: str,
        api_url: str = "https://api.cloudflare.com/client/v4",
        timeout: float = 5,
    ) -> None:
        zone = clean_word("zone_id", zone_id)
        self.url = f"{clean_url('api_url', api_url)}/zones/{zone}/purge_cache"
        self.timeout = clean_timeout(timeout)
        self._token = clean_word("token", token)

    def purge(self, tags: Sequence[str]) -> None:
        body = json.dumps({"tags": list(tags)}).encode()
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": "application/json"}
        reply = send(Request(self.url, body, headers), self.timeout)
        why = ""
        with suppress(ValueError, LookupError, TypeError):  # A gateway's error page isn't JSON.
            answer = json.loads(reply.body)
            if reply.status == 200 and answer["success"] is True:
                return
            why = answer["errors"][0]["message"]
        raise reply.failure("Cloudflare", why)
