"""Moves this process's counts to the database, and takes a tenant or a key out of them."""

from __future__ import annotations

import logging
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

from django import db

from .. import clock, tallies
from ..backends.redis.breaker import RedisUnavailable
from ..conf import on_reset
from ..contracts import registry
from ..contracts.queries_contract import QueriesContract
from ..freshness.database import databases, open_database
from ..models.statistics import Bucket, Monitor, Sample
from ..planning.dependency_keys import canonical
from ..planning.plans import with_parents
from ..planning.tables import table_name
from . import figures, history, periods, shapes, storage
from .figures import PROJECT, Figures, add_counts
from .survey import Survey

logger = logging.getLogger("django_cachecontract")

#: Seconds that a flush waits for SQLite's write lock. What it can't store waits for the next one.
FLUSH_PATIENCE = 0.05
ERASE_PATIENCE = 30
_CLOCK_SKEW = 2


class _Progress:
    """How far this process has got with storing its counts."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.stored: dict[str, Counter[str]] = {}
        self.stored_texts: dict[str, float] = {}
        self.survey = Survey()
        self.surveyed = 0.0


_progress = cache(_Progress)
on_reset(_progress.cache_clear)


def flush(patience: float = FLUSH_PATIENCE) -> bool:
    """Store what was counted since the last flush, in one row. Returns whether that is done.

    Inside a transaction, or when the database fails, the counts are kept for next time.
    """
    progress = _progress()
    if storage.in_transaction() or not progress.lock.acquire(timeout=patience):
        return False
    try:
        totals = _running_totals()
        if sample := _since_last_flush(totals):
            with storage.writing(patience):
                _add_observations(sample, progress)
                shapes.store_texts(progress.stored_texts)
                storage.rows(Sample).create(time=periods.now(), figures=figures.encode(sample))
            progress.stored = totals
            for label, counts in list(tallies.by_contract.items()):
                if label in sample and counts.worst_stale == sample[label].peaks.get("stale"):
                    counts.worst_stale = 0
    except db.Error:
        logger.debug("Statistics can't be stored.", exc_info=True)
        return False
    finally:
        progress.lock.release()
    return True


def unflushed() -> dict[str, Figures]:
    """What only this process knows so far, by contract."""
    return _since_last_flush(_running_totals())


def _running_totals() -> dict[str, Counter[str]]:
    everyone = {**tallies.by_contract, PROJECT: tallies.project}
    totals = {label: counts.as_counter() for label, counts in everyone.items()}
    for label, more in shapes.running_totals().items():
        totals.setdefault(label, Counter()).update(more)
    return totals


def _since_last_flush(totals: dict[str, Counter[str]]) -> dict[str, Figures]:
    stored, sample = _progress().stored, {}
    for label, total in totals.items():
        if new := total - stored.get(label, Counter()):
            sample[label] = shapes.as_figures(new)
            if label != PROJECT and (age := tallies.of(label).worst_stale):
                sample[label].note_peak("stale", age)
    project = figures.combined(Figures(each.counts, each.peaks) for each in sample.values())
    return {**sample, PROJECT: project} if sample else {}


def _add_observations(sample: dict[str, Figures], progress: _Progress) -> None:
    project = sample[PROJECT]
    if writes := project.under("write:"):
        _attribute_writes(sample, writes)
    for database in list(databases.values()):
        ledger, position = database.follower.ledger, database.follower.stamp.position
        if ledger and position:
            with suppress(RedisUnavailable):
                if (age := ledger.catch_up().watermark_age) < float("inf"):
                    project.note_peak("watermark", age)
    if clock.now() >= progress.survey.due:
        erased = storage.rows(Monitor).values_list("erased", flat=True).first()
        # This process may not have heard of an erasure yet, and must not bring the tenant back.
        may_hold_erased = erased and erased > progress.surveyed - _CLOCK_SKEW
        progress.surveyed = periods.now()
        for label, found in progress.survey.take().items():
            if may_hold_erased:
                found.tenants, found.keys = {}, {}
            sample.setdefault(label, Figures()).add(found)


def _attribute_writes(sample: dict[str, Figures], writes: dict[str, int]) -> None:
    """Count each write for the contracts that depend on its table."""
    by_table: defaultdict[str, dict[str, int]] = defaultdict(dict)
    for name, count in writes.items():
        by_table[name.rsplit(":", 2)[0]][f"write:{name}"] = count
    database, state = open_database(storage.alias())
    for label, contract in registry.contracts().items():
        try:
            watches = database.plan(contract, state).watches
        except Exception:  # Reading the contract raises this, where somebody will see it.
            continue
        tables = {watch.table for watch in watches}
        if isinstance(contract, QueriesContract):  # Its queries are planned one by one.
            tables.update(table_name(each._meta.db_table) for each in with_parents(contract.model))
        for table in by_table.keys() & tables:
            add_counts(sample.setdefault(label, Figures()).counts, by_table[table])


def catch_up(patience: float = 2) -> None:
    """Bring the buckets up to date with this process and with all that others have flushed."""
    if flush(patience):
        with suppress(db.Error):  # What is already rolled up is still worth showing.
            history.roll_up(patience)


@dataclass(frozen=True, kw_only=True)
class Summary:
    hits: int
    reads: int
    #: Statements that changed a table which the contract depends on.
    writes: int
    #: Bytes, serialised. None until an entry has been stored.
    mean_entry_size: float | None


def summary(label: str) -> Summary:
    """A contract's last week."""
    catch_up()
    week = figures.combined(history.series(label, periods.WEEK, periods.now()).values())
    return Summary(
        hits=week.totals().hits,
        reads=week.totals().reads,
        writes=sum(week.under("write:").values()),
        mean_entry_size=week["stored_bytes"] / week["stored"] if week["stored"] else None,
    )


def erase_tenant(tenant_id: object) -> None:
    """Remove its id, and the digests of its keys and of SHARED ones. Plain counts stay."""
    tenant = canonical(tenant_id)

    def scrub(held: Figures) -> None:
        held.tenants.pop(tenant or "", None)
        held.keys = {k: n for k, n in held.keys.items() if k.partition(" ")[2] not in (tenant, "")}

    _rewrite(scrub)


def erase_keys(labels: Collection[str]) -> None:
    """Remove all digests of these contracts' keys, since a deleted row's can't be worked out."""
    _rewrite(lambda held: held.keys.clear(), labels)


def _rewrite(scrub: Callable[[Figures], None], labels: Collection[str] | None = None) -> None:
    def is_changed(held: Figures) -> bool:
        before = len(held.keys) + len(held.tenants)
        scrub(held)
        return len(held.keys) + len(held.tenants) < before

    with storage.locked(ERASE_PATIENCE) as monitor:
        monitor.erased = periods.now()
        monitor.save(update_fields=["erased"])
        samples, buckets = storage.rows(Sample), storage.rows(Bucket)
        for pk, text in samples.values_list("pk", "figures"):
            sample = figures.decode_sample(text)
            if sum(is_changed(sample[name]) for name in sample if labels is None or name in labels):
                samples.filter(pk=pk).update(figures=figures.encode(sample))
        if labels is not None:
            buckets = buckets.filter(contract__in=labels)
        scrubbed = [
            (figures.encode(held), pk)
            for pk, text in buckets.values_list("pk", "figures")
            if is_changed(held := figures.decode(text))
        ]
        history.replace_figures(scrubbed)
