"""The overview's row per contract."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from django.utils.html import format_html, format_html_join
from django.utils.safestring import SafeString

from ..monitoring import wording
from ..monitoring.health import ContractHealth, Report

#: From the one that most needs a look.
_TONES = ("critical", "warning", "advice", "switched", "good", "quiet")
_RARELY = 0.2


class Status(NamedTuple):
    tone: str
    text: str


class Row(NamedTuple):
    contract: ContractHealth
    status: Status


class Column(NamedTuple):
    title: str
    sort_key: Callable[[Row], Any]
    is_number: bool = True


COLUMNS = {
    "contract": Column("Contract", lambda row: row.contract.label.lower(), False),
    "owner": Column("Owner", lambda row: row.contract.owner.lower(), False),
    "reads": Column("Reads", lambda row: row.contract.reads),
    "rate": Column("Hit rate", lambda row: row.contract.hit_rate or 0),
    "stale": Column("Worst staleness", lambda r: r.contract.worst_stale / r.contract.max_stale),
    "saved": Column("Time saved", lambda row: row.contract.seconds_saved),
    "status": Column("Status", lambda row: _TONES.index(row.status.tone), False),
}


def status_of(contract: ContractHealth, report: Report) -> Status:
    for alert in report.alerts:
        if alert.subject == contract.label:
            return Status(alert.level, alert.title)
    if switch := switch_of(contract):
        return Status("switched", switch)
    if contract.hit_rate is None:
        return Status("quiet", "Bypassed" if contract.reads else "No reads")
    if contract.hit_rate < (contract.hit_rate_target or 0):
        return Status("advice", "Under target")
    if contract.hit_rate < _RARELY and not contract.hit_rate_target:
        return Status("quiet", "Rarely hits")
    return Status("good", "Healthy")


def switch_of(contract: ContractHealth) -> str:
    share = f" {contract.percent}%" if contract.percent < 100 else ""
    if contract.mode == "on":
        return share and f"Canary{share}"
    return "Disabled" if contract.mode == "off" else f"Shadow{share}"


def build(report: Report, order: str, url_of: Callable[[str], str]) -> dict[str, Any]:
    """``order`` is a column's name, after a minus sign for descending."""
    chosen, descending = order.removeprefix("-"), order.startswith("-")
    if chosen not in COLUMNS:
        chosen, descending = "status", False
    rows = [Row(contract, status_of(contract, report)) for contract in report.contracts]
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
    # Several times quicker than a template's loop, which matters with hundreds of contracts.
    body = format_html_join("\n", "{}", ([_html(row, url_of)] for row in rows))
    return {"headers": headers, "body": body}


def _html(row: Row, url_of: Callable[[str], str]) -> SafeString:
    contract, target = row.contract, row.contract.hit_rate_target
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
        format_html("<p><small>{}</small></p>", contract.shadow) if contract.shadow else "",
    )
