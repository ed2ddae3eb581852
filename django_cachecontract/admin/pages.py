"""What the overview and a contract's page show."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from urllib.parse import urlencode

from django import db
from django.http import QueryDict

from ..contracts import registry
from ..contracts.contract import Contract
from ..contracts.queries_contract import QueriesContract
from ..monitoring import health, history, periods, statistics
from ..monitoring.alerts import Alert
from ..monitoring.figures import PROJECT, Figures
from ..monitoring.periods import HOUR, PERIODS, QUARTER, WEEK, Period
from ..operations import actions, cards, controls, switches
from ..reads.refusals import UNWATCHED
from . import charts, panels, queues, table

UrlOf = Callable[[str], str]
#: One cause can raise the same alert for every contract.
ALERTS_OF_A_KIND = 2
ACTIONS_SHOWN = 5
#: The parameters that say how the operator is looking at the dashboard.
_VIEW = ("period", "o", "q", "owner", "status")


def overview(query: QueryDict, url_of: UrlOf) -> dict[str, Any]:
    period, now = _period(query), periods.now()
    report = health.report(period)
    plotter, contracts = _plotter(PROJECT, period, now), report.contracts
    bound = min((contract.max_stale for contract in contracts), default=None)
    watermark = charts.of_watermark(plotter, bound, "Tightest bound", embedded=not report.redis)
    view = view_of(query)

    def linked(label: str) -> str:
        return url_of(label) + view

    return {
        **_common(report, period, linked, report.alerts),
        "tiles": panels.tiles(plotter.whole, contracts),
        "charts": [*charts.of_traffic(plotter), watermark],
        "table": table.build(report, query, linked),
        "switches": Counter(filter(None, map(table.switch_of, contracts))).most_common(),
        "rankings": {"Why reads missed": panels.misses(plotter.whole)},
        "facts": panels.infrastructure(report),
        "queues": queues.tables(report),
        "view_query": view,
        "owners": len({contract.owner for contract in contracts}),
        **history_of(None, ACTIONS_SHOWN),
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
    # A writer doesn't know what a function or a fragment was seen to read in other processes.
    counts_all_writes = contract.model is not None
    traffic = charts.of_traffic(
        plotter, contract.hit_rate_target, counts_all_writes=counts_all_writes
    )
    return {
        **_common(report, period, url_of, alerts),
        "contract": state,
        "status": table.status_of(state, report),
        "switch": table.switch_of(state),
        "tiles": panels.tiles(whole, [state]),
        "charts": [*traffic, watermark],
        "rankings": panels.rankings(whole, counts_all_writes=counts_all_writes),
        "facts": {
            "Entries": panels.entries(label, whole),
            "Loads and refreshes": panels.loads(whole),
            "Checks against the database": panels.checks(whole),
            **panels.infrastructure(report),
        },
        "switches": _switches(contract) if state.switched_by else [],
        **history_of(contract, ACTIONS_SHOWN),
        **(_queries(label, whole, now) if isinstance(contract, QueriesContract) else {}),
        "unwatched": sorted(whole.under(UNWATCHED)),
        "card": cards.card(contract).rows(),
    }


def _queries(label: str, whole: Figures, now: float) -> dict[str, Any]:
    try:
        shapes = panels.query_shapes(whole)
    except db.Error:  # The report has an alert for this.
        shapes = []
    # A process reports such a view once, and goes on treating it so.
    views = _plotter(label, WEEK, now).whole.under("writing view:")
    return {"has_queries": True, "shapes": shapes, "writing_views": sorted(views)}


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


def view_of(query: QueryDict, **more: str) -> str:
    """A query string that keeps the period, the sort and the filters."""
    kept = {name: query[name] for name in _VIEW if query.get(name)} | more
    return f"?{urlencode(kept)}" if kept else ""


def history_of(contract: Contract | None, limit: int) -> dict[str, Any]:
    try:
        return {"actions": actions.latest(contract, limit)}
    except db.Error:
        return {"actions": [], "history_error": True}


def _switches(contract: Contract) -> list[str]:
    try:
        return switches.explain(contract, controls.switches())
    except (controls.OperationFailed, db.Error) as error:
        return [f"Its switches can't be read: {error}"]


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
        "tone": urgent[0].level
        if urgent
        else "good"
        if report.verdict == health.HEALTHY
        else "switched",
        "verdict": report.verdict,
        "alerts": shown,
        "more_alerts": [
            f"{title}: {count - ALERTS_OF_A_KIND} more, marked in the table."
            for title, count in seen.items()
            if count > ALERTS_OF_A_KIND
        ],
    }
