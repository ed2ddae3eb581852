"""The overview's row per contract."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from django.core.paginator import Paginator
from django.http import QueryDict
from django.utils.html import format_html, format_html_join
from django.utils.safestring import SafeString

from ..monitoring import wording
from ..monitoring.health import ContractHealth, Report

#: From the one that most needs a look.
_TONES = ("critical", "warning", "advice", "switched", "good", "quiet")
_RARELY = 0.2
PAGE_ROWS = 100


class StatusLabel(NamedTuple):
    tone: str
    text: str


class TableRow(NamedTuple):
    contract: ContractHealth
    status: StatusLabel


class TableColumn(NamedTuple):
    title: str
    sort_key: Callable[[TableRow], Any]
    is_number: bool = True


COLUMNS = {
    "contract": TableColumn("Contract", lambda row: row.contract.label.lower(), False),
    "owner": TableColumn("Owner", lambda row: row.contract.owner.lower(), False),
    "reads": TableColumn("Reads", lambda row: row.contract.reads),
    "rate": TableColumn("Hit rate", lambda row: row.contract.hit_rate or 0),
    "stale": TableColumn(
        "Worst staleness", lambda r: r.contract.worst_stale / r.contract.max_stale
    ),
    "saved": TableColumn("Time saved", lambda row: row.contract.seconds_saved),
    "status": TableColumn("Status", lambda row: _TONES.index(row.status.tone), False),
}


def status_of(contract: ContractHealth, report: Report) -> StatusLabel:
    for alert in report.alerts:
        if alert.subject == contract.label:
            return StatusLabel(alert.level, alert.title)
    if switch := switch_of(contract):
        return StatusLabel("switched", switch)
    if contract.obstacle:
        return StatusLabel("advice", f"Not cached: {contract.obstacle}")
    if contract.hit_rate is None:
        return StatusLabel("quiet", "Bypassed" if contract.reads else "No reads")
    if contract.hit_rate < (contract.hit_rate_target or 0):
        return StatusLabel("advice", "Under target")
    if contract.hit_rate < _RARELY and not contract.hit_rate_target:
        return StatusLabel("quiet", "Rarely hits")
    return StatusLabel("good", "Healthy")


def switch_of(contract: ContractHealth) -> str:
    share = f" {contract.percent}%" if contract.percent < 100 else ""
    if contract.mode == "on":
        return share and f"Canary{share}"
    return "Disabled" if contract.mode == "off" else f"Shadow{share}"


def _matches(row: TableRow, query: QueryDict) -> bool:
    contract, status = row
    text = f"{contract.label} {contract.owner} {status.text}".casefold()
    return (
        all(word in text for word in query.get("q", "").casefold().split())
        and query.get("owner", "").casefold() in ("", contract.owner.casefold())
        and query.get("status", "").casefold() in ("", status.text.casefold())
    )


def build(report: Report, query: QueryDict, url_of: Callable[[str], str]) -> dict[str, Any]:
    """The parameter ``o`` is a column's name, after a minus sign for descending."""
    order = query.get("o", "")
    chosen, descending = order.removeprefix("-"), order.startswith("-")
    if chosen not in COLUMNS:
        chosen, descending = "status", False
    rows = [TableRow(contract, status_of(contract, report)) for contract in report.contracts]
    choices = {
        "owner": sorted(Counter(row.contract.owner for row in rows).items()),
        "status": sorted(Counter(row.status.text for row in rows).items()),
    }
    rows = [row for row in rows if _matches(row, query)]
    rows.sort(key=COLUMNS["reads"].sort_key, reverse=True)
    rows.sort(key=COLUMNS[chosen].sort_key, reverse=descending)
    headers = [
        {
            "title": column.title,
            "is_number": column.is_number,
            "sorted": name == chosen and ("descending" if descending else "ascending"),
            "order": "-" * (not descending if name == chosen else column.is_number) + name,
        }
        for name, column in COLUMNS.items()
    ]
    page = Paginator(rows, PAGE_ROWS).get_page(query.get("page"))
    filters = [
        (name, [(text, n, text.casefold() == query.get(name, "").casefold()) for text, n in found])
        for name, found in choices.items()
    ]
    # Several times quicker than a template's loop, which matters with hundreds of contracts.
    body = format_html_join("\n", "{}", ([_html(row, url_of)] for row in page))
    return {"headers": headers, "body": body, "page": page, "filters": filters}


def _html(row: TableRow, url_of: Callable[[str], str]) -> SafeString:
    contract, target = row.contract, row.contract.hit_rate_target
    whose = {"own": "its own switch", "every contract": "the switch for every contract"}
    by = " and ".join(whose[each] for each in contract.switched_by)
    notes = [by and f"By {by}", contract.shadow]
    return format_html(
        '<tr><th scope="row"><a href="{}">{}</a></th><td>{}</td>'
        '<td class="cc-number" data-title="Reads">{}</td>'
        '<td class="cc-number" data-title="Hit rate">{} <small>{}</small>'
        '<svg class="cc-bar" aria-hidden="true"><rect width="{}" height="100%"/></svg></td>'
        '<td class="cc-number" data-title="Staleness">{} <small>of {}</small></td>'
        '<td class="cc-number" data-title="Saved">{}</td>'
        '<td><span class="cc-pill cc-{}">{}</span>{}</td></tr>',
        url_of(contract.label),
        contract.label,
        contract.owner,
        wording.number(contract.reads),
        wording.percent(contract.hit_rate),
        f"target {wording.percent(target)}" if target else "",
        f"{contract.hit_rate or 0:.1%}",
        wording.duration(contract.worst_stale),
        wording.duration(contract.max_stale),
        wording.duration(contract.seconds_saved),
        *row.status,
        format_html_join("", "<p><small>{}</small></p>", zip(filter(None, notes))),
    )
