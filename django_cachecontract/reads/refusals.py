"""Tells the owner of a contract why its results aren't kept, and what would change that."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from functools import lru_cache

from .. import tallies
from ..conf import on_reset
from ..contracts.contract import Contract

logger = logging.getLogger("django_cachecontract")

#: Starts the name of an event in the statistics. The rest is a model to add to ``depends``.
UNWATCHED = "unwatched:"


def report_refusal(contract: Contract, unwatched: Sequence[str], advice: Sequence[str]) -> None:
    events = tallies.of(contract.label).events
    for label in unwatched:
        events[UNWATCHED + label] += 1
    if unwatched:
        advice = [f"Nothing watches {', '.join(unwatched)}. Add them to depends.", *advice]
    _log_once(contract, " ".join(advice))


@lru_cache(maxsize=1_000)
def _log_once(contract: Contract, advice: str) -> None:
    logger.warning("A result of %s wasn't kept. %s", contract.label, advice)


on_reset(_log_once.cache_clear)
