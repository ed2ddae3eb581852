from __future__ import annotations

from typing import Any

from django.core.checks import CheckMessage, Error, Tags, register

from ..conf import config
from ..exceptions import InvalidContract
from .conf import edge


@register(Tags.caches)
def check_edge(**kwargs: Any) -> list[CheckMessage]:
    try:
        config()
    except InvalidContract:
        return []  # The project's own check reports that.
    try:
        edge()
    except InvalidContract as mistake:
        return [Error(mistake.message, hint=mistake.hint, id=mistake.check_id)]
    return []
