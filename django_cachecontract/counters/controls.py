"""What operators can see of counters, and do with the amounts that were set aside."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from decimal import Decimal
from math import inf
from typing import Any

import msgspec
from django.db.models import Count, Min, Q, QuerySet
from django.db.models.functions import Now

from ..backends.connection_state import ConnectionState
from ..conf import suggest
from ..exceptions import InvalidKey
from ..freshness.consumer import STALLED_AFTER, outboxes
from ..freshness.database import Database
from ..models.counters import CounterProgress, CounterStep
from ..planning.dependency_keys import canonical
from . import folding
from .adding import watch_of
from .buffer import Buffer
from .contract import counters
from .steps import chunks, decode_address

Problem = CounterStep.Problem
SHOWN = 10


@dataclass(frozen=True, kw_only=True)
class CounterStatus:
    """One counter in one database."""

    label: str
    database: str
    #: Empty for the steps of a counter that is no longer declared.
    owner: str
    max_loss: float
    #: Steps that wait, plus rows that have an amount in Redis, and the oldest one's age in seconds.
    backlog: int
    age: float
    #: Amounts that were set aside: for rows that are gone, and because the column refused them.
    gone: int
    refused: int
    #: The latest of those, in words.
    set_aside: tuple[str, ...]
    #: Whether adds have waited for much longer than a fold should take to come.
    stalled: bool


def status() -> list[CounterStatus]:
    return [each for database, state in outboxes() for each in _status_in(database, state)]


def _status_in(database: Database, state: ConnectionState) -> Iterator[CounterStatus]:
    queue, is_waiting = CounterStep.objects.using(database.alias), Q(problem="")
    totals = queue.values("counter").annotate(
        waiting=Count("pk", filter=is_waiting),
        gone=Count("pk", filter=Q(problem=Problem.GONE)),
        every=Count("pk"),
        oldest=Min("created", filter=is_waiting),
        now=Min(Now()),
    )
    with state.untracked():
        found: dict[str, Any] = {row["counter"]: row for row in totals}
        used = CounterProgress.objects.using(database.alias).in_bulk()
    here = {label for label, contract in counters().items() if contract.alias == database.alias}
    for label in sorted({*here, *found, *(used.keys() & counters().keys())}):
        row = found.get(label) or {"waiting": 0, "gone": 0, "every": 0}
        age = (row["now"] - row["oldest"]).total_seconds() if row["waiting"] else 0
        buffer = Buffer.of(database, state, label, used[label].nonce) if label in used else None
        buffered, buffered_age = buffer.measure() if buffer else (0, 0)
        latest = queue.filter(~is_waiting, counter=label).order_by("-pk")[:SHOWN]
        with state.untracked():
            set_aside = tuple(map(_in_words, latest)) if row["every"] > row["waiting"] else ()
        contract, age = counters().get(label), max(age, buffered_age)
        yield CounterStatus(
            label=label,
            database=database.alias,
            owner=contract.owner if contract else "",
            max_loss=contract.max_loss if contract else 0,
            stalled=age > STALLED_AFTER + (2 * contract.max_stale if contract else 0),
            backlog=row["waiting"] + buffered,
            age=age,
            gone=row["gone"],
            refused=row["every"] - row["waiting"] - row["gone"],
            set_aside=set_aside,
        )


def _in_words(step: CounterStep) -> str:
    try:
        address = decode_address(step.address)
    except msgspec.DecodeError:
        return str(step)
    amount, key = Decimal(f"{step.amount}E-{address.places}"), ", ".join(map(str, address.key))
    tenant = f" of tenant {address.tenant}" if address.tenant else ""
    return f"{amount:+,} for {key:.80}{tenant}: {step.get_problem_display()}"


def retry(label: str) -> int:
    """Put the amounts that were set aside back in the queue. Returns how many."""
    changed = 0
    for state, rows in _steps_of(label):
        with state.untracked():
            changed += rows.exclude(problem="").update(problem="", created=Now())
    return changed


def discard(label: str) -> int:
    """Delete what was set aside, or every step of a counter that is no longer declared."""
    deleted, is_declared = 0, label in counters()
    for state, rows in _steps_of(label):
        with state.untracked():
            deleted += (rows.exclude(problem="") if is_declared else rows).delete()[0]
    return deleted


def erase(
    database: Database, state: ConnectionState, tenant: object, tables: Collection[str], pk: object
) -> None:
    """Leave no step of a tenant's deleted rows, or else of the deleted row in these tables.

    A row that still exists keeps its adds. Folding tells the two apart.
    """
    queue, known = CounterStep.objects.using(database.alias), counters()

    def is_erased(label: str, text: str) -> bool:
        try:
            address = decode_address(text)
            if tenant is not None:
                return address.tenant == canonical(tenant)
            contract = known.get(label)
            if contract is None or watch_of(contract).table not in tables:
                return False
            return address.key == contract.identify((pk,))[1]
        except (msgspec.DecodeError, InvalidKey):
            return False

    def among(problems: list[Problem]) -> Iterator[QuerySet[CounterStep]]:
        listed = queue.filter(problem__in=problems).values_list("pk", "counter", "address")
        ids = [id for id, label, text in listed if is_erased(label, text)]
        return (queue.filter(pk__in=some) for some in chunks(ids))

    if not state.is_open:  # A rollback would lose the adds that a fold takes out of Redis.
        with state.untracked():
            for rows in among([Problem.RANGE, Problem.REFUSED]):
                rows.update(problem="", created=Now())
        folding.fold(database, state, folding.When.NOW, inf)
    with state.untracked():
        for rows in among([Problem.GONE]):
            rows.delete()


def find(label: str) -> str:
    """The label of a counter that is declared or has steps, from any letter case."""
    known = {*counters(), *(each.label for each in status())}
    for candidate in [label, *known]:
        if candidate in known and candidate.lower() == label.strip().lower():
            return candidate
    raise LookupError(f"There is no counter {label!r}. {suggest(label, list(known))}")


def _steps_of(label: str) -> Iterator[tuple[ConnectionState, QuerySet[CounterStep]]]:
    for database, state in outboxes():
        yield state, CounterStep.objects.using(database.alias).filter(counter=label)
