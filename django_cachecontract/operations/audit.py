"""Compares a sample of live entries with the database, and repairs what differs.

Whoever runs an audit samples Redis and its own memory. No other process's memory can be reached,
so each is asked, through the outbox, to sample its own between requests.
"""

from __future__ import annotations

import logging
import secrets
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cache

from django import db
from django.db.models import F
from django.db.transaction import atomic
from django.utils import timezone

from .. import clock, tallies
from ..backends.connection_state import ConnectionState
from ..backends.redis.breaker import RedisUnavailable
from ..capture.delivery import publish
from ..compat.interrupts import is_interruption
from ..conf import on_reset
from ..context import detached, next_sequence
from ..contracts import registry
from ..contracts.contract import Contract
from ..contracts.queries_contract import QueriesContract
from ..freshness.database import Database, databases
from ..freshness.listing import MAX_AGE
from ..models.audits import Audit
from ..monitoring import storage
from ..planning.changes import Change
from ..planning.dependency_keys import digest_of, purge_key
from ..reads.scoped_cache import ScopedCache
from ..reads.source import LoadContext
from . import sampling
from .arguments import ContractReference, find_contracts
from .databases import on_each
from .differences import differences
from .sampling import Specimen

logger = logging.getLogger("django_cachecontract")

SAMPLE = 100
#: A process that is asked checks this many entries per contract, for at most so many seconds.
OWN_SAMPLE, OWN_SECONDS = 20, 0.05
ASKED_FOR = timedelta(minutes=10)
#: Seconds. A statement that runs its own transactions is recorded just after it commits.
GRACE = 0.1
_ASK = digest_of("audit")


@dataclass
class _Tally:
    checked: int = 0
    wrong: int = 0
    fields: set[str] = field(default_factory=set)


def can_audit(contract: Contract) -> bool:
    if isinstance(contract, QueriesContract):
        return True  # In process memory only: Redis holds no query's parameters.
    return sampling.can_reload(contract) and not contract.changes_with_time


def run(
    contract: ContractReference | None = None, *, sample: int = SAMPLE, wait: float = 0
) -> dict[str, Audit]:
    """Audit one contract or all. Waits ``wait`` seconds for what other processes find."""
    named = find_contracts(contract)
    labels = [each.label for each in named if can_audit(each)]
    if contract is not None and not labels:
        raise ValueError(
            f"{named[0].label} can't be audited: its value depends on more than its tenant, its "
            "key and the database."
        )
    runs = _begin(labels)

    def sample_database(database: Database, state: ConnectionState) -> None:
        publish(state, Change.of_keys("AUDIT", _ASK))
        database.prove(state, next_sequence(), MAX_AGE)
        with suppress(RedisUnavailable):  # Then nobody is being served from it either.
            _record(_examine(sampling.sample_redis(database, labels, sample)))

    _answered().runs.update(runs)
    on_each(sample_database)
    _record(_examine(sampling.sample_memory(labels, sample)))
    if wait:
        clock.sleep(wait)
    return {label: result for label, result in storage.latest_audits().items() if label in runs}


def advice(contract: Contract) -> str:
    if contract.outside_writers:
        return "Check its triggers with `manage.py cachecontract triggers`."
    return "If triggers, procedures or other programs write its tables, declare outside_writers."


class _Answered:
    def __init__(self) -> None:
        #: Requests that were heard of up to this sequence have been answered.
        self.sequence = 0
        self.runs: dict[str, int] = {}


_answered = cache(_Answered)
on_reset(_answered.cache_clear)


def answer_requests(**kwargs: object) -> None:
    """A receiver for ``idle``. It does no I/O unless a request may have come."""
    answered = _answered()
    heard = [database.follower.invalidations for database in list(databases.values())]
    if all(
        each.sequence <= answered.sequence or each.spared([_ASK], answered.sequence)
        for each in heard
    ):
        return
    if storage.connection_state().is_open:
        return
    answered.sequence = next_sequence()
    try:
        with storage.bookkeeping():
            recent = storage.rows(Audit).filter(when__gt=timezone.now() - ASKED_FOR)
            asked = dict(recent.values_list("contract", "run"))
    except db.Error:
        logger.debug("Audit requests can't be read.", exc_info=True)
        return
    known = registry.contracts()
    runs = {
        label: number
        for label, number in asked.items() - answered.runs.items()
        if label in known and can_audit(known[label])
    }
    answered.runs.update(runs)
    if runs:
        specimens = sampling.sample_memory(runs, OWN_SAMPLE)
        _record(_examine(specimens, clock.now() + OWN_SECONDS))


def _examine(specimens: Iterable[Specimen], deadline: float = float("inf")) -> dict[str, _Tally]:
    findings: defaultdict[str, _Tally] = defaultdict(_Tally)
    unloadable = set()
    for specimen in specimens:
        label = specimen.contract.label
        if label in unloadable:
            continue
        try:
            fields = _judge(specimen)
        except sampling.Gone:
            continue
        except Exception as error:
            if is_interruption(error):
                raise
            # Its message may quote a value.
            logger.warning("%s can't be audited: a load raised %s.", label, type(error).__name__)
            unloadable.add(label)
            continue
        if fields is not None:
            findings[label].checked += 1
            findings[label].wrong += bool(fields)
            findings[label].fields |= fields
        if clock.now() > deadline:
            break
    return findings


def _judge(specimen: Specimen) -> set[str] | None:
    """The fields that were wrong, now repaired. None if the entry can't be judged."""
    scoped_cache, state = specimen.open()
    database, source = scoped_cache.bound.database, scoped_cache.bound.source
    if not (specimen.belongs_to(scoped_cache) and specimen.is_served(scoped_cache)):
        return None
    if (truth := _load(specimen, scoped_cache, state)) is None:
        return None
    if not (fields := differences(source, specimen.raw, truth)):
        return fields

    def is_unexplained() -> bool:
        # Whatever write the load saw has committed, and so has its outbox row.
        caught_up = database.catch_up_now(state) and database.follower is scoped_cache.follower
        return caught_up and specimen.is_served(scoped_cache)

    if state.pending or not is_unexplained():
        return None
    clock.sleep(GRACE)
    again = _load(specimen, scoped_cache, state)
    if again is None or differences(source, truth, again) or not is_unexplained():
        return None
    repair = purge_key(specimen.contract.label, scoped_cache.tenant, specimen.key_id)
    publish(state, Change.of_keys("REPAIR", repair))
    return fields


def _load(specimen: Specimen, scoped_cache: ScopedCache, state: ConnectionState) -> object:
    """The raw value, or None if it is no longer one that could be cached."""
    with detached(specimen.tenant):
        context = LoadContext(state.connection, scoped_cache.tenant, scoped_cache.vary)
        [loaded] = scoped_cache.bound.source.load(context, [specimen.key])
    return None if loaded.refusal else loaded.raw


def _begin(labels: list[str]) -> dict[str, int]:
    number, rows = secrets.randbits(62), storage.rows(Audit)
    fresh = {"run": number, "when": timezone.now(), "checked": 0, "wrong": 0, "fields": []}
    with storage.bookkeeping():
        rows.bulk_create([Audit(label, **fresh) for label in labels], ignore_conflicts=True)
        rows.filter(contract__in=labels).update(**fresh)
        rows.filter(when__lt=timezone.now() - timedelta(days=30)).delete()
    return dict.fromkeys(labels, number)


def _record(findings: dict[str, _Tally]) -> None:
    for label, tally in findings.items():
        # The row below lasts until the next audit. The statistics keep a finding for a week.
        counted = tallies.of(label).events
        counted.update(audit_checked=tally.checked, audit_wrong=tally.wrong)
        counted.update(f"audit_wrong:{name}" for name in tally.fields)
        if tally.wrong:
            contract = registry.contracts()[label]
            logger.error(
                "%s (owner: %s): %d checked, %d wrong in %s, and repaired. %s",
                *(label, contract.owner, tally.checked, tally.wrong),
                *(", ".join(sorted(tally.fields)), advice(contract)),
            )
        # By label alone: a later audit that began meanwhile must not lose a finding.
        row = storage.rows(Audit).filter(contract=label)
        with storage.bookkeeping(), atomic(using=storage.alias()):
            row.update(checked=F("checked") + tally.checked, wrong=F("wrong") + tally.wrong)
            if tally.fields:
                known = row.values_list("fields", flat=True).first() or ()
                row.update(fields=sorted({*known, *tally.fields}))
