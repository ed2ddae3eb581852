"""Counters and subscribers in plain words, beside the contracts' cards."""

from __future__ import annotations

from dataclasses import dataclass

from ..conf import config
from ..counters.contract import CounterContract, counters
from ..counters.controls import CounterStatus
from ..events.controls import SubscriberStatus
from ..events.registry import Subscriber, subscribers
from ..monitoring import queues
from ..monitoring.wording import count, duration
from .cards import in_markdown


@dataclass(frozen=True, kw_only=True)
class QueueCard:
    label: str
    kind: str
    terms: dict[str, str]

    def as_markdown(self) -> str:
        return in_markdown(self.label, [*self.terms.items()])


def queue_cards(label: str | None = None) -> list[QueueCard]:
    """Every card, or the one with this label."""
    counted, subscribed = queues.survey()
    found = [
        _of_counter(each, [c for c in counted if c.label == name])
        for name, each in counters().items()
    ] + [
        _of_subscriber(each, [s for s in subscribed if s.name == name])
        for name, each in subscribers().items()
    ]
    return [card for card in found if label is None or card.label.lower() == label.strip().lower()]


def _of_counter(contract: CounterContract, by_database: list[CounterStatus]) -> QueueCard:
    loss = f"at most {contract.max_loss:g} s of adds, if Redis is lost"
    terms = {
        "Owner": contract.owner,
        "Source": f"a counter in {contract.model._meta.label}.{contract.field.name}",
        "Scope": f"per tenant ({contract.tenant})" if contract.scoped else "shared by all tenants",
        "Bound": f"{contract.max_stale:g} s",
        "May lose": loss if contract.max_loss else "nothing",
        "Approval": f"approved by {contract.approved_by}"
        if contract.approved_by
        else "none needed",
        "Backlog": _backlog([(each.backlog, each.age) for each in by_database], "add"),
        "Set aside": count(sum(each.gone + each.refused for each in by_database), "amount"),
    }
    return QueueCard(label=contract.label, kind="counter", terms=terms)


def _of_subscriber(subscriber: Subscriber, by_database: list[SubscriberStatus]) -> QueueCard:
    limit = duration(config().OUTBOX_RETENTION)
    terms = {
        "Owner": subscriber.owner,
        "Source": f"changes to {', '.join(model._meta.label for model in subscriber.models)}",
        "Outside writers": "heard" if subscriber.outside_writers else "not heard",
        "Delivery": f"at least once. More than {limit} behind, it is told to read every row again.",
        "Backlog": _backlog([(each.backlog, each.lag) for each in by_database], "change"),
        "Paused": "yes" if any(each.paused for each in by_database) else "no",
        "Last error": next((each.last_error for each in by_database if each.failures), "none"),
    }
    return QueueCard(label=subscriber.name, kind="subscriber", terms=terms)


def _backlog(by_database: list[tuple[int, float]], noun: str) -> str:
    if not by_database:
        return "not known"
    waiting, age = sum(size for size, _ in by_database), max(age for _, age in by_database)
    return f"{count(waiting, noun)}, the oldest for {duration(age)}" if waiting else "none"
