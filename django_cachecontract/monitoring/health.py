"""The state of the whole cache, for the admin, the status command and the alerts."""

from __future__ import annotations

import logging
from contextlib import suppress
from dataclasses import dataclass, field

import msgspec
from django import db

from ..conf import on_reset
from ..contracts import registry
from ..contracts.contract import Contract
from ..counters.controls import CounterStatus
from ..events.controls import SubscriberStatus
from ..freshness.database import aliases
from ..functions.discovery import declare_fragments
from ..http import purging
from ..models import Switch
from ..models.audits import Audit
from ..models.statistics import RaisedAlert
from ..signals import alert_cleared, alert_raised
from . import alerts, history, periods, probes, queues, statistics, storage, wording
from .alerts import LEVELS, Alert
from .figures import EXCUSED, PROJECT, Figures, Totals, ranked
from .history import Sums
from .periods import HOUR, QUARTER, RECENT, WEEK, Period
from .probes import DatabaseHealth, RedisHealth

logger = logging.getLogger("django_cachecontract")
HEALTHY = "Healthy"
_LOG_LEVELS = {"critical": logging.ERROR, "warning": logging.WARNING, "advice": logging.WARNING}


@dataclass(frozen=True)
class Shadow:
    """What the cache would have done with the reads that were made in shadow mode."""

    reads: int
    hits: int
    mismatches: int

    @classmethod
    def of(cls, figures: Figures) -> Shadow:
        return cls(figures["bypass:shadow"], figures["shadow_hits"], figures["shadow_mismatches"])

    def __str__(self) -> str:
        rate = wording.percent(self.hits / self.reads if self.reads else 0)
        return f"{rate} of {self.reads:,} would have hit, {self.mismatches:,} differed"


@dataclass(frozen=True, kw_only=True)
class ContractHealth:
    label: str
    owner: str
    #: "on", "shadow" or "off", and the share of tenants that it applies to.
    mode: str
    percent: int
    #: The switches that keep it from being simply on: "own", "every contract" or both.
    switched_by: tuple[str, ...]
    #: Why none of its recent reads could use the cache, if none could.
    obstacle: str | None
    reads: int
    hits: int
    misses: int
    bypasses: int
    stale: int
    #: Leaves out reads that were sent to the database on purpose. None without reads.
    hit_rate: float | None
    hit_rate_target: float | None
    #: Seconds: the oldest stale value that was served, and the bound on that.
    worst_stale: float
    max_stale: float
    #: Hits times the mean time that the database took per key.
    seconds_saved: float
    #: None unless it is in shadow mode.
    shadow: Shadow | None
    #: From the latest audit.
    checked: int
    wrong: int
    audit_age: float | None


@dataclass(frozen=True, kw_only=True)
class Report:
    healthy: bool
    #: The state of the whole cache, in a few words.
    verdict: str
    #: The name of the period that the contracts' figures cover.
    period: str
    alerts: list[Alert]
    databases: list[DatabaseHealth]
    #: None in embedded mode.
    redis: RedisHealth | None
    #: None unless a CDN is purged.
    purges: purging.Status | None
    contracts: list[ContractHealth]
    counters: list[CounterStatus]
    subscribers: list[SubscriberStatus]


@dataclass
class _Records:
    """What the database remembers."""

    recent: dict[str, Figures]
    before: dict[str, Sums] = field(default_factory=dict)
    week: dict[str, Sums] = field(default_factory=dict)
    shown: dict[str, Sums] = field(default_factory=dict)
    shadowed: dict[str, Figures] = field(default_factory=dict)
    shadowed_lately: dict[str, Figures] = field(default_factory=dict)
    audits: dict[str, Audit] = field(default_factory=dict)
    switches: dict[str, tuple[str, int]] = field(default_factory=dict)
    idle_for: float = float("inf")


def report(period: Period = HOUR) -> Report:
    """Works with Redis down. With the database down, it has only this process's latest counts."""
    statistics.catch_up()
    return _report(period)


def _report(period: Period) -> Report:
    declare_fragments()
    now, redis = periods.now(), probes.probe_redis()
    databases = {alias: probes.probe_database(alias) for alias in aliases()}
    try:
        records = _read_records(period, now)
    except db.Error as error:
        records = _Records(statistics.unflushed())
        home = storage.alias()
        databases[home] = DatabaseHealth(alias=home, error=type(error).__name__)

    found: list[Alert] = []
    contracts = registry.contracts()
    in_use = {label for label, recent in records.recent.items() if recent.totals().attempts}
    bound = min((contracts[label].max_stale for label in in_use & contracts.keys()), default=0)
    for database in databases.values():
        found += alerts.about_database(database, records.idle_for, bound)
    if redis:
        found += alerts.about_redis(redis, records.recent.get(PROJECT, Figures()))
    purges = None
    with suppress(db.Error):  # That database has an alert of its own.
        if purges := purging.status():
            found += alerts.about_purges(purges)
    counters, subscribers = queues.survey()
    found += queues.alerts(counters, subscribers)
    for label, contract in contracts.items():
        recent = records.recent.get(label, Figures())
        found += alerts.about_traffic(contract, recent, records.before.get(label, Sums()))
        found += alerts.about_worth(contract, records.week.get(label, Sums()), now)
        found += alerts.about_audits(contract, records.audits.get(label), recent)
        found += alerts.about_shadow(contract, records.shadowed_lately.get(label, Figures()))
    described = [_describe(contract, records) for contract in contracts.values()]
    return Report(
        verdict=_verdict(found, described, has_queues=bool(counters or subscribers)),
        healthy=all(alert.level == "advice" for alert in found),
        period=period.name,
        alerts=sorted(found, key=lambda alert: LEVELS.index(alert.level)),
        databases=list(databases.values()),
        redis=redis,
        purges=purges,
        contracts=described,
        counters=counters,
        subscribers=subscribers,
    )


def _verdict(found: list[Alert], contracts: list[ContractHealth], *, has_queues: bool) -> str:
    if urgent := sum(alert.level != "advice" for alert in found):
        return f"{wording.count(urgent, 'alert')} to act on"
    if not contracts:
        return HEALTHY if has_queues else "Nothing is declared"
    if all(each.mode == "off" for each in contracts):
        return "Caching is off"
    in_use = [each for each in contracts if each.reads] or contracts
    if all(each.mode != "on" or not each.percent or each.obstacle for each in in_use):
        return "No read is served from the cache"
    return HEALTHY


def _obstacle(recent: Figures) -> str | None:
    totals = recent.totals()
    if totals.hits or totals.miss or not totals.attempts:
        return None
    reasons = [why for why, _ in ranked(recent.under("bypass:")) if f"bypass:{why}" not in EXCUSED]
    return reasons[0] if reasons else None


def _read_records(period: Period, now: float) -> _Records:
    since, week = RECENT.starts(now)[0], history.sums(WEEK, now)
    batch = [t for t, f in history.series(PROJECT, QUARTER, now).items() if f.totals().attempts]
    with storage.bookkeeping():
        switches = storage.rows(Switch).values_list("contract", "mode", "percent")
        in_shadow = [label for label, mode, _ in switches if mode == Switch.Mode.SHADOW]
        if Switch.ALL in in_shadow:
            in_shadow = list(registry.contracts())
        return _Records(
            recent=history.by_contract(RECENT.span, since),
            before=history.sums(HOUR, now, before=since),
            week=week,
            shown=week if period is WEEK else history.sums(period, now),
            shadowed=history.by_contract(period.span, period.starts(now)[0], in_shadow),
            shadowed_lately=history.by_contract(HOUR.span, HOUR.starts(now)[0], in_shadow),
            audits=storage.latest_audits(),
            switches={label: (mode, percent) for label, mode, percent in switches},
            idle_for=now - max(batch, default=float("-inf")),
        )


def _describe(contract: Contract, records: _Records) -> ContractHealth:
    label = contract.label
    totals: Totals = records.shown.get(label, Sums()).totals
    cost = totals.seconds_per_key or records.week.get(label, Sums()).totals.seconds_per_key or 0
    chosen = [records.switches.get(name, ("on", 100)) for name in (Switch.ALL, label)]
    modes, last_audit = {mode for mode, _ in chosen}, records.audits.get(label)
    mode = next(mode for mode in ("off", "shadow", "on") if mode in modes)
    return ContractHealth(
        label=label,
        owner=contract.owner,
        mode=mode,
        percent=min(percent for _, percent in chosen),
        switched_by=tuple(
            whose
            for whose, name in (("own", label), ("every contract", Switch.ALL))
            if name in records.switches
        ),
        obstacle=_obstacle(records.recent.get(label, Figures())),
        reads=totals.reads,
        hits=totals.hits,
        misses=totals.miss,
        bypasses=totals.bypass,
        stale=totals.stale,
        hit_rate=totals.hit_rate,
        hit_rate_target=contract.hit_rate_target,
        worst_stale=totals.worst_stale,
        max_stale=contract.max_stale,
        seconds_saved=totals.hits * cost,
        shadow=Shadow.of(records.shadowed.get(label, Figures())) if mode == "shadow" else None,
        checked=last_audit.checked if last_audit else 0,
        wrong=last_audit.wrong if last_audit else 0,
        audit_age=max(0, periods.now() - last_audit.when.timestamp()) if last_audit else None,
    )


#: What this process announced while the database couldn't record it.
_unrecorded: dict[tuple[str, str], Alert] = {}
on_reset(_unrecorded.clear)


def check(patience: float = 5) -> Report:
    """Roll up and prune the statistics, and announce the alerts that started or ended."""
    statistics.catch_up(patience)
    current = _report(HOUR)
    active = {(alert.kind, alert.subject): alert for alert in current.alerts}
    known = dict(_unrecorded)
    if any(each.error and each.alias == storage.alias() for each in current.databases):
        _unrecorded.update(active)
        _announce(known, known | active)
        return current
    with suppress(db.OperationalError):  # Somebody else has the lock. The next check will do it.
        with storage.locked(patience) as monitor:
            monitor.checked = periods.now()
            monitor.save(update_fields=["checked"])
            history.prune(monitor.checked)
            known |= _record(active)
        _unrecorded.clear()
        _announce(known, active)
    return current


def _record(active: dict[tuple[str, str], Alert]) -> dict[tuple[str, str], Alert]:
    """Make these the raised alerts. Returns those that were."""
    raised = storage.rows(RaisedAlert)
    rows = {(row.kind, row.subject): row for row in raised.all()}
    raised.filter(pk__in=[row.pk for key, row in rows.items() if key not in active]).delete()
    raised.bulk_create(
        RaisedAlert(kind=kind, subject=subject, alert=msgspec.json.encode(alert).decode())
        for (kind, subject), alert in active.items()
        if (kind, subject) not in rows
    )
    return {key: msgspec.json.decode(row.alert, type=Alert) for key, row in rows.items()}


def _announce(before: dict[tuple[str, str], Alert], after: dict[tuple[str, str], Alert]) -> None:
    for key, alert in after.items():
        if key not in before:
            logger.log(_LOG_LEVELS[alert.level], "%s", alert, extra={"alert": alert})
            alert_raised.send_robust(Alert, alert=alert)
    for key, alert in before.items():
        if key not in after:
            logger.info("Cleared: %s (%s).", alert.title, alert.subject, extra={"alert": alert})
            alert_cleared.send_robust(Alert, alert=alert)
