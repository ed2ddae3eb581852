"""Counters and subscribers, as the dashboard, ``status``, the alerts and the metrics show them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from django import db
from django.utils import timezone

from ..counters import controls as counters
from ..counters.controls import CounterStatus
from ..events import controls as subscribers
from ..events.controls import SubscriberStatus
from .alerts import KINDS, Alert, project_owner
from .wording import count, duration

#: A subscriber may fail this many runs in a row, which takes a few seconds, and call nobody.
TOLERATED_FAILURES = 2
COUNTER_TITLES = ("Counter", "Database", "Owner", "Waiting", "Oldest", "Set aside", "May lose")
SUBSCRIBER_TITLES = ("Subscriber", "Database", "Owner", "State", "Waiting", "Lag", "Last success")


def survey() -> tuple[list[CounterStatus], list[SubscriberStatus]]:
    with suppress(db.Error):  # That database has an alert of its own.
        return counters.status(), subscribers.status()
    return [], []


def counter_row(each: CounterStatus) -> tuple[str, ...]:
    return (
        *(each.label, each.database, each.owner or "no longer declared", f"{each.backlog:,}"),
        duration(each.age if each.backlog else None),
        f"{each.refused:,} refused, {each.gone:,} gone" if each.set_aside else "none",
        duration(each.max_loss) if each.max_loss else "nothing",
    )


def subscriber_row(each: SubscriberStatus) -> tuple[str, ...]:
    states = {"paused": each.paused, "failing": each.failures, "not being run": each.stalled}
    since = timezone.now() - each.last_success if each.last_success else None
    return (
        *(each.name, each.database, each.owner),
        next((name for name, holds in states.items() if holds), "active"),
        *(f"{each.backlog:,}", duration(each.lag)),
        "never" if since is None else f"{duration(abs(since.total_seconds()))} ago",
    )


def alerts(counted: list[CounterStatus], subscribed: list[SubscriberStatus]) -> Iterator[Alert]:
    for each in counted:
        where = f"In {each.database!r},"
        if each.stalled:
            message = f"{where} {count(each.backlog, 'add')} waited for up to {duration(each.age)}."
            message += "" if each.owner else " No counter of this name is declared."
            yield _alert("folding-stopped", each.label, each.owner, message)
        if each.refused:
            message = f"{where} its column didn't take {count(each.refused, 'amount')}."
            yield _alert("amounts-set-aside", each.label, each.owner, message)
    for one in (one for one in subscribed if not one.paused):
        lag = f"It is {duration(one.lag)} behind in {one.database!r}."
        if one.failures > TOLERATED_FAILURES:
            message = f"{lag} {count(one.failures, 'run')} failed. {one.last_error}"
            yield _alert("subscriber-failing", one.name, one.owner, message)
        elif one.stalled:
            yield _alert("subscriber-stopped", one.name, one.owner, lag)


def _alert(kind: str, subject: str, owner: str, message: str) -> Alert:
    owner = owner or project_owner()
    return Alert(kind=kind, subject=subject, owner=owner, message=message, **KINDS[kind]._asdict())


def gauges(
    counted: list[CounterStatus], subscribed: list[SubscriberStatus]
) -> Iterator[tuple[str, str, list[str], dict[Any, Any]]]:
    """Each metric's name, help, label names, and values by labels."""
    for name, text, attribute in (
        ("backlog", "Adds that wait to be folded.", "backlog"),
        ("backlog_age_seconds", "The age of the oldest.", "age"),
        ("refused", "Amounts that the column didn't take.", "refused"),
        ("gone", "Amounts whose row was gone.", "gone"),
    ):
        values = {(c.label, c.owner, c.database): getattr(c, attribute) for c in counted}
        # Prometheus's linter refuses the word "counter" in a metric's name.
        yield f"buffered_{name}", text, ["counter", "owner", "database"], values
    for name, text, attribute in (
        ("backlog", "Changes that it hasn't looked at.", "backlog"),
        ("lag_seconds", "The age of the oldest.", "lag"),
        ("failures", "Runs in a row that failed.", "failures"),
        ("paused", "1 while it is paused.", "paused"),
    ):
        values = {(s.name, s.owner, s.database): getattr(s, attribute) for s in subscribed}
        yield f"subscriber_{name}", text, ["subscriber", "owner", "database"], values
