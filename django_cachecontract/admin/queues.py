"""The dashboard's tables of counters and subscribers, and the controls on their rows."""

from __future__ import annotations

from typing import Any

from django import forms

from ..counters import controls as counters
from ..events import controls as subscribers
from ..events import registry
from ..monitoring import queues, wording
from ..monitoring.health import Report
from ..operations.subjects import Subject
from .controls import ControlForm


def tables(report: Report) -> list[dict[str, Any]]:
    counter_rows = [
        {
            "name": each.label,
            "cells": [*zip(queues.COUNTER_TITLES, queues.counter_row(each), strict=True)],
            "notes": each.set_aside,
            "actions": [
                *(["retry"] if each.set_aside else []),
                *(["discard"] if each.set_aside or not each.owner else []),
            ],
        }
        for each in report.counters
    ]
    subscriber_rows = [
        {
            "name": each.name,
            "cells": [*zip(queues.SUBSCRIBER_TITLES, queues.subscriber_row(each), strict=True)],
            "notes": [each.last_error] if each.failures else [],
            "actions": [
                *([] if each.paused else ["pause"]),
                *(["resume"] if each.paused or each.failures else []),
                "resend",
            ],
        }
        for each in report.subscribers
    ]
    return [
        {"heading": "Counters", "titles": queues.COUNTER_TITLES, "rows": counter_rows},
        {"heading": "Subscribers", "titles": queues.SUBSCRIBER_TITLES, "rows": subscriber_rows},
    ]


class _OnSubscriber(ControlForm):
    for_contracts = False
    name = forms.CharField(label="Subscriber", max_length=255)

    def check(self) -> list[Subject]:
        self.target = f"the subscriber {registry.find(self.cleaned_data['name']).name}"
        return []

    def apply(self) -> list[str]:
        name = registry.find(self.cleaned_data["name"]).name
        self.act(name)
        return [
            f"The subscriber {name} is {'paused' if each.paused else 'active'} in "
            f"{each.database!r}, with {wording.count(each.backlog, 'change')} waiting."
            for each in subscribers.status()
            if each.name == name
        ]

    @staticmethod
    def act(name: str) -> None:
        raise NotImplementedError


class Pause(_OnSubscriber):
    title, act = "Pause", staticmethod(subscribers.pause)
    effect = (
        "It is called no more until it is resumed. If it falls behind by more than "
        "OUTBOX_RETENTION, it then has to read every row again."
    )


class Resume(_OnSubscriber):
    title, act = "Resume", staticmethod(subscribers.resume)
    effect = "Its next run goes on from where it stopped, without waiting."


class Resend(_OnSubscriber):
    title, act = "Resend everything to", staticmethod(subscribers.resend)
    effect = "Its next run tells it to read every row of its models again, which may be heavy."


class _OnCounter(ControlForm):
    for_contracts = False
    name = forms.CharField(label="Counter", max_length=255)

    def check(self) -> list[Subject]:
        self.cleaned_data["name"] = label = counters.find(self.cleaned_data["name"])
        self.target = f"the amounts that {label} set aside"
        return []


class Retry(_OnCounter):
    title = "Retry"
    effect = "They join the queue again. Those that still can't be folded are set aside again."

    def apply(self) -> list[str]:
        return [f"Queued {wording.count(counters.retry(self.cleaned_data['name']), 'amount')}."]


class Discard(_OnCounter):
    title = "Discard"
    effect = (
        "They are deleted, and never counted. For a counter that is no longer declared, so are "
        "all the adds that wait."
    )

    def apply(self) -> list[str]:
        return [f"Deleted {wording.count(counters.discard(self.cleaned_data['name']), 'amount')}."]


CONTROLS: dict[str, type[ControlForm]] = {
    control.__name__.lower(): control for control in (Pause, Resume, Resend, Retry, Discard)
}
