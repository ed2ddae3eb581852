"""The verbs of ``manage.py cachecontract``."""

from .advising import Suggest
from .base import Verb
from .controlling import Canary, Disable, Enable, Erase, Purge, Reset, Shadow
from .inspecting import Audit, Cards, Status
from .maintaining import Drain, Publish, Triggers, Warm

VERBS: dict[str, type[Verb]] = {
    verb.__name__.lower(): verb
    for verb in (
        *(Suggest, Status, Audit, Cards),
        *(Disable, Enable, Canary, Shadow, Purge, Erase, Reset),
        *(Drain, Publish, Warm, Triggers),
    )
}
