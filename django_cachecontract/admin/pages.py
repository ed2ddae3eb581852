"""What the overview and a contract's page show."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from django import db
from django.http import QueryDict
from django.template.defaultfilters import filesizeformat

from ..declarations import registry
from ..declarations.terms import Contract
from ..monitoring import health, history, periods, probes, statistics, wording
from ..monitoring.alerts import Alert
from ..monitoring.figures import DEFENCES, PROJECT, TOP, Figures, ranked
from ..monitoring.periods import HOUR, PERIODS, QUARTER, Period
from ..operations import cards
from . import charts, table

UrlOf = Callable[[str], str]
#: One cause can raise the same alert for every contract.
ALERTS_OF_A_KIND = 2
_USUAL_MISSES = ("cold", "expired", "invalidated", "evicted", "too large")


class Tile(NamedTuple):
    title: str
    value: str
    note: str


class Rank(NamedTuple):
    name: str
    note: str
    amount: str
    width: str


def overview(query: QueryDict, url_of: UrlOf) -> dict[str, Any]:
    period, now = _period(query), periods.now()
    report = health.report(period)
    plotter, contracts = _plotter(PROJECT, period, now), report.contracts
    bound = min((contract.max_stale for contract in contracts), default=None)
    watermark = charts.of_watermark(plotter, bound, "Tightest bound", embedded=not report.redis)
    linked = _with_period(url_of, query)
    return {
        **_common(report, period, linked, report.alerts),
        "tiles": _tiles(plotter.whole, contracts),
        "charts": [*charts.of_traffic(plotter), watermark],
        "table": table.build(report, query.get("o", ""), linked),
        "switches": Counter(filter(None, map(table.switch_of, contracts))).most_common(),
        "rankings": {"Why reads missed": _misses(plotter.whole)},
        "facts": _infrastructure(report),
        "owners": len({contract.owner for contract in contracts}),
    }


def contract_page(contract: Contract, query: QueryDict, url_of: UrlOf) -> dict[str, Any]:
    period, now, label = _period(query), periods.now(), contract.label
    report = health.report(period)
    [state] = [each for each in report.contracts if each.label == label]
    plotter = _plotter(label, period, now)
    whole = plotter.whole
    watermark = charts.of_watermark(
        _plotter(PROJECT, period, now), contract.max_stale, "Bound", embedded=not report.redis
    )
    others = registry.contracts().keys() - {label}
    alerts = [alert for alert in report.alerts if alert.subject not in others]
    return {
        **_common(report, period, url_of, alerts),
        "contract": state,
        "status": table.status_of(state, report),
        "switch": table.switch_of(state),
        "tiles": _tiles(whole, [state]),
        "charts": [*charts.of_traffic(plotter, contract.hit_rate_target), watermark],
        "rankings": _rankings(whole),
        "facts": {
            "Entries": _entries(label, whole),
            "Loads and refreshes": _loads(whole),
            "Checks against the database": _checks(whole),
            **_infrastructure(report),
        },
        "card": cards.card(contract).rows(),
    }


def _period(query: QueryDict) -> Period:
    if chosen := PERIODS.get(query.get("period", "").lower()):
        return chosen
    # Where traffic has only just begun, the hour's charts would be nearly empty.
    statistics.catch_up()
    now = periods.now()
    with suppress(db.Error):
        if min(history.series(PROJECT, HOUR, now), default=now) >= QUARTER.starts(now)[0] - 60:
            return QUARTER
    return HOUR


def _with_period(url_of: UrlOf, query: QueryDict) -> UrlOf:
    name = query.get("period", "")
    return (lambda label: f"{url_of(label)}?period={name}") if name in PERIODS else url_of


def _plotter(label: str, period: Period, now: float) -> charts.Plotter:
    try:
        return charts.Plotter(history.series(label, period, now), period, now)
    except db.Error:  # The report has an alert for this.
        return charts.Plotter({}, period, now)


def _common(
    report: health.Report, period: Period, url_of: UrlOf, alerts: list[Alert]
) -> dict[str, Any]:
    known = registry.contracts()
    shown, seen = [], Counter[str]()
    for alert in alerts:
        seen[alert.title] += 1
        if seen[alert.title] <= ALERTS_OF_A_KIND or alert.subject not in known:
            shown.append((alert, url_of(alert.subject) if alert.subject in known else ""))
    urgent = [alert for alert in alerts if alert.level != "advice"]
    return {
        "report": report,
        "period": period,
        "periods": PERIODS.values(),
        "tone": urgent[0].level if urgent else "good",
        "verdict": f"{wording.count(len(urgent), 'alert')} to act on" if urgent else "Healthy",
        "alerts": shown,
        "more_alerts": [
            f"{title}: {count - ALERTS_OF_A_KIND} more, marked in the table."
            for title, count in seen.items()
            if count > ALERTS_OF_A_KIND
        ],
    }


def _tiles(whole: Figures, contracts: list[health.ContractHealth]) -> list[Tile]:
    totals = whole.totals()
    worst = max(contracts, key=lambda each: each.worst_stale / each.max_stale, default=None)
    ages = [contract.audit_age for contract in contracts if contract.audit_age is not None]
    staleness = "no stale value was served"
    if worst and (totals.stale or worst.worst_stale):
        served = wording.count(totals.stale, "stale serve")
        staleness = f"of {wording.duration(worst.max_stale)} allowed, {served}"
    reads = f"{totals.hits:,} of {wording.count(totals.attempts, 'read')}"
    if on_purpose := totals.reads - totals.attempts:
        reads += f"; {on_purpose:,} opted out"
    return [
        Tile("Hit rate", wording.percent(totals.hit_rate), reads),
        Tile(
            "Database time saved",
            wording.duration(sum(contract.seconds_saved for contract in contracts)),
            f"estimated; {wording.duration(totals.load_micros / 1e6)} spent on loads",
        ),
        Tile("Worst staleness", wording.duration(worst.worst_stale if worst else 0), staleness),
        Tile(
            "Audits",
            f"{whole['audit_wrong']:,} wrong" if whole["audit_checked"] else wording.UNKNOWN,
            f"{_audited(whole)}; the latest {wording.duration(round(min(ages)))} ago"
            if ages
            else "none has run yet",
        ),
    ]


def _infrastructure(report: health.Report) -> dict[str, list[tuple[str, str]]]:
    found = {}
    for database in report.databases:
        if database.error or not database.caches:
            state = f"Raised {database.error}" if database.error else "Not cached: it has no outbox"
            facts = [("State", state)]
        else:
            facts = [
                ("Outbox backlog", wording.count(database.backlog, "change")),
                ("Oldest waiting", wording.duration(database.backlog_age)),
            ]
            if report.redis:
                facts.append(("Watermark age", wording.duration(database.watermark_age)))
        found[f"Database: {database.alias}"] = facts
    if (redis := report.redis) is None:
        found["Redis"] = [("Mode", "Embedded, with no Redis")]
    else:
        found["Redis"] = [("Breaker", "Open" if redis.breaker_open else "Closed")]
        if redis.error:
            found["Redis"].append(("State", f"Not answering: {redis.error}"))
        elif redis.used_memory:
            limit = f" of {filesizeformat(redis.max_memory)}" if redis.max_memory else ", no limit"
            found["Redis"] += [
                ("Memory", f"{filesizeformat(redis.used_memory)}{limit}"),
                ("Evictions", f"{redis.evicted_keys:,} ({redis.policy})"),
            ]
    if purges := report.purges:
        last = purges.last_success
        since = max(0, periods.now() - last.timestamp()) if last else None
        found["CDN purges"] = [
            ("State", f"Failing: {purges.last_error}" if purges.failing else "Working"),
            ("Waiting", f"{purges.backlog:,}"),
            ("Last success", "Never" if since is None else f"{wording.duration(since)} ago"),
        ]
    return found


def _misses(whole: Figures) -> list[Rank]:
    misses = dict.fromkeys(_USUAL_MISSES, 0) | whole.under("miss:")
    bypasses = {"bypassed": 0} | whole.under("bypass:")
    reasons = {(why.capitalize(), ""): count for why, count in misses.items()} | {
        ("Bypassed", "bypass()" if why == "bypassed" else why): n for why, n in bypasses.items()
    }
    return _ranks(reasons, len(reasons))


def _rankings(whole: Figures) -> dict[str, list[Rank]]:
    writes = {}
    for name, count in whole.under("write:").items():
        table_name, verb, precision = name.rsplit(":", 2)
        writes[f"{verb} {table_name}", "table-wide" if precision == "table" else ""] = count
    keys = {}
    for name, count in whole.keys.items():
        digest, _, tenant = name.partition(" ")
        keys[digest, tenant and f"tenant {tenant}"] = count
    return {
        "Why it missed": _misses(whole),
        "Writes that invalidate it": _ranks(writes),
        "Hottest keys": _ranks(keys),
        "Busiest tenants": _ranks({(f"Tenant {t}", ""): n for t, n in whole.tenants.items()}),
    }


def _ranks(counts: Mapping[tuple[str, str], int], limit: int = TOP) -> list[Rank]:
    most = max(counts.values(), default=0) or 1
    return [Rank(*name, f"{n:,}", f"{n / most:.1%}") for name, n in ranked(counts)[:limit]]


def _entries(label: str, whole: Figures) -> list[tuple[str, str]]:
    def size(value: float | None) -> str:
        return filesizeformat(value) if value else wording.UNKNOWN

    facts = [
        ("Mean size, serialised", size(whole["stored_bytes"] / (whole["stored"] or 1))),
        ("Largest, in memory", size(whole.peaks.get("largest"))),
        ("Most keys in one process", wording.number(whole.peaks.get("keys"))),
    ]
    if (in_redis := probes.keys_in_redis(label)) is not None:
        facts.append(("Keys in Redis, estimated", f"{in_redis:,}"))
    return facts


def _loads(whole: Figures) -> list[tuple[str, str]]:
    always = {
        "load_errors": "Failed loads",
        "refresh_failed": DEFENCES["refresh_failed"],
        "store_failed": "Values that Redis didn't take",
    }
    titles = always | {name: title for name, title in DEFENCES.items() if whole[name]}
    return [(title, f"{whole[name]:,}") for name, title in titles.items()]


def _checks(whole: Figures) -> list[tuple[str, str]]:
    facts = [("Audits", _audited(whole))]
    if fields := whole.under("audit_wrong:"):
        facts.append(("Fields that differed", ", ".join(sorted(fields))))
    if (shadow := health.Shadow.of(whole)).reads:
        facts.append(("Shadow mode", str(shadow)))
    return facts


def _audited(whole: Figures) -> str:
    return f"{whole['audit_checked']:,} checked, {whole['audit_wrong']:,} wrong"
