from __future__ import annotations

import json
from contextlib import suppress

from .calls import Reply, clean_word
from .json_api import JsonApiBackend


class Cloudflare(JsonApiBackend):
    """Purges by cache tag. The token needs the Cache Purge permission."""

    batch_size = 100
    tag_header = "Cache-Tag"
    honours_vary = False
    tags_field, token_header, token_prefix = "tags", "Authorization", "Bearer "

    def __init__(
        self,
        *,
        zone_id: str,
        token: str,
        api_url: str = "https://api.cloudflare.com/client/v4",
        timeout: float = 5,
    ) -> None:
        path = f"/zones/{clean_word('zone_id', zone_id)}/purge_cache"
        super().__init__(api_url, path, token, timeout)

    def check(self, reply: Reply) -> None:
        why = ""
        with suppress(ValueError, LookupError, TypeError):  # A gateway's error page isn't JSON.
            answer = json.loads(reply.body)
            if reply.status == 200 and answer["success"] is True:
                return
            why = answer["errors"][0]["message"]
        raise reply.failure("Cloudflare", why)
