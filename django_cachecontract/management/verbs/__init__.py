"""The verbs of ``manage.py cachecontract``."""

from .advising import SuggestVerb
from .base import Verb
from .controlling import (
    CanaryVerb,
    DisableVerb,
    EnableVerb,
    EraseVerb,
    PurgeVerb,
    ResetVerb,
    ShadowVerb,
)
from .inspecting import AuditVerb, CardsVerb, StatusVerb
from .maintaining import DrainVerb, PublishVerb, TriggersVerb, WarmVerb

VERBS: dict[str, type[Verb]] = {
    verb.name(): verb
    for verb in (
        *(SuggestVerb, StatusVerb, AuditVerb, CardsVerb),
        *(DisableVerb, EnableVerb, CanaryVerb, ShadowVerb, PurgeVerb, EraseVerb, ResetVerb),
        *(DrainVerb, PublishVerb, WarmVerb, TriggersVerb),
    )
}
