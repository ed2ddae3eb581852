"""A django-debug-toolbar panel that lists a request's cached reads."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any

from debug_toolbar.panels import Panel
from django.utils.html import format_html, format_html_join

from ..reads import events

#: Listeners hear every thread, and this tells one request's reads from another's.
_recording: ContextVar[CacheContractPanel | None] = ContextVar("cachecontract_panel", default=None)

_COLUMNS = ("Contract", "Owner", "Tier", "Why", "Age (s)", "Bound (s)", "Time (ms)")


class CacheContractPanel(Panel):
    title = nav_title = "Cache contracts"
    is_async = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._reads: list[events.Read] = []

    def enable_instrumentation(self) -> None:
        _recording.set(self)
        events.listeners.append(self._hear)

    def disable_instrumentation(self) -> None:
        _recording.set(None)
        if self._hear in events.listeners:
            events.listeners.remove(self._hear)

    def _hear(self, read: events.Read) -> None:
        if _recording.get() is self:
            self._reads.append(read)

    def generate_stats(self, request: object, response: object) -> None:
        # Keys and tenants are left out: the toolbar may store this.
        rows = [
            [
                ", ".join(each.label for each in (read.contract, *read.others)),
                read.contract.owner,
                ", ".join(f"{count} {outcome}" for outcome, count in read.outcomes.items()),
                ", ".join(read.reasons),
                f"{read.age:.3f}",
                f"{min(each.max_stale for each in (read.contract, *read.others)):g}",
                f"{read.seconds * 1000:.2f}",
            ]
            for read in self._reads
        ]
        self.record_stats({"rows": rows})  # type: ignore[no-untyped-call]

    @property
    def _rows(self) -> Any:
        return self.get_stats().get("rows", ())  # type: ignore[no-untyped-call]

    @property
    def nav_subtitle(self) -> str:
        count = len(self._rows)
        return f"{count} read{'s' * (count != 1)}"

    @property
    def content(self) -> str:
        head = format_html_join("", "<th>{}</th>", zip(_COLUMNS))
        row = f"<tr>{'<td>{}</td>' * len(_COLUMNS)}</tr>"
        body = format_html_join("", row, self._rows)
        return format_html("<table><thead><tr>{}</tr></thead><tbody>{}</tbody></table>", head, body)
