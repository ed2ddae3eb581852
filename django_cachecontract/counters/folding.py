"""Adds waiting steps to their columns, and sets aside those that can't be added.

Steps are deleted in the transaction that writes their column, under the counter's lock. So each is
folded exactly once, whoever dies and however many fold at the same time.
"""

from __future__ import annotations

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from datetime import timedelta
from enum import Enum, auto
from time import time
from typing import Any

import msgspec
from django import db
from django.db.models import Min, QuerySet
from django.db.models.functions import Now
from django.db.transaction import atomic

from .. import clock
from ..backends.connection_state import ConnectionState
from ..context import bypass, detached
from ..contracts import registry
from ..exceptions import InvalidKey
from ..freshness.consumer import take_turns
from ..freshness.database import Database
from ..models.counters import CounterProgress, CounterStep
from ..planning.dependency_keys import canonical
from . import steps
from .adding import Key, add_to_column, watch_of
from .buffer import Buffer
from .contract import CounterContract, counters
from .schemas import in_schema

logger = logging.getLogger("django_cachecontract")

Problem = CounterStep.Problem
#: Steps per transaction.
WORKER_BATCH, REQUEST_BATCH = 50_000, 2_000
#: For how long the amounts of rows that are gone stay on view.
KEEP_GONE = timedelta(days=7)
_REFUSALS = (db.IntegrityError, db.DataError, db.InternalError, db.ProgrammingError)
_MYSQL_SIGNAL = 1644


class When(Enum):
    """Each fold invalidates what holds the column, so it isn't done at every chance."""

    NOW = auto()
    #: A worker folds twice per ``max_stale``...
    WORKER = auto()
    #: ...so a request does only if a step has waited for all of it.
    REQUEST = auto()


def fold(database: Database, state: ConnectionState, when: When, time_limit: float) -> int:
    """Save each counter's buffer, and fold those that are due. Returns how many steps."""
    known, deadline = counters(), clock.now() + time_limit
    if not known:
        return 0
    with state.untracked():
        used = CounterProgress.objects.using(database.alias).in_bulk()

    def save(label: str) -> int:
        if buffer := Buffer.of(database, state, label, used[label].nonce):
            buffer.save(database, state)
        return 0

    def fold_one(label: str) -> int:
        contract, last_fold = known[label], used[label].last_fold if label in used else 0
        if when is When.WORKER and 0 <= time() - last_fold < contract.max_stale / 2:
            return 0
        if when is When.REQUEST and ages[label] < contract.max_stale:
            return 0
        size = REQUEST_BATCH if when is When.REQUEST else WORKER_BATCH
        with detached(None), bypass():
            return Folder(contract, database, state).run(size, deadline)

    take_turns([*used.keys() & known.keys()], save)
    with state.untracked():
        waiting = CounterStep.objects.using(database.alias).filter(problem="").values("counter")
        oldest = waiting.annotate(oldest=Min("created"), now=Min(Now()))
        ages = {row["counter"]: (row["now"] - row["oldest"]).total_seconds() for row in oldest}
    return take_turns([*ages.keys() & known.keys()], fold_one)


@dataclass
class Sum:
    """One address's steps in a batch."""

    address: str
    ids: list[int] = field(default_factory=list)
    increase: int = 0
    decrease: int = 0
    key: Key = ()
    tenant: str | None = None


class Folder:
    def __init__(self, contract: CounterContract, database: Database, state: ConnectionState):
        self.contract, self.database, self.state = contract, database, state
        self.rows: QuerySet[Any] = QuerySet(contract.field.model, using=database.alias)
        self.is_own_transaction = not state.is_open
        #: The last step that was looked at. Those of a locked row are passed, and wait.
        self._after = 0
        self._done: list[int] = []
        self._aside: dict[Problem, Counter[str]] = {}

    def run(self, size: int, deadline: float) -> int:
        label, folded = self.contract.label, 0
        steps.progress_of(self.state, label)
        while True:
            self._done, self._aside = [], defaultdict(Counter)
            has_more = steps.exclusively(self.state, label, lambda row: self._batch(row, size))
            if has_more is None:
                return folded
            folded += len(self._done)
            for problem, amounts in self._aside.items():
                message = "%s: the adds to %d row(s) were set aside, because %s."
                logger.warning(message, label, len(amounts), problem.label)
            if not has_more or clock.now() > deadline:
                return folded

    def _batch(self, progress: CounterProgress, size: int) -> bool:
        state, label, table = self.state, self.contract.label, steps.table(self.database)
        found = state.query(
            f"SELECT id, address, amount FROM {table} "
            f"WHERE counter = %s AND problem = '' AND id > %s ORDER BY id LIMIT {size}",
            [label, self._after],
        )
        sums: dict[str, Sum] = {}
        for id, address, amount in found:
            each = sums.get(address) or sums.setdefault(address, Sum(address))
            each.ids.append(id)
            self._after = id
            each.increase += max(amount, 0)
            each.decrease += min(amount, 0)
        if state.connection.vendor == "postgresql" and self.is_own_transaction:
            state.execute("SET CONSTRAINTS ALL IMMEDIATE")  # Or one row would fail the commit.
        for schema, some in self._by_schema(sums.values()).items():
            with nullcontext() if self._is_in(schema) else in_schema(state, schema):
                self._fold_sums(self._with_rows(some, self._is_in(schema)))
        steps.delete(self.database, state, self._done)
        for problem, amounts in self._aside.items():
            steps.append(self.database, state, label, amounts.items(), problem.value)
        if Problem.GONE in self._aside:
            old = CounterStep.objects.using(self.database.alias).filter(
                counter=label, problem=Problem.GONE, created__lt=Now() - KEEP_GONE
            )
            with state.untracked():
                old.delete()
        progress.folds += 1
        if len(found) < size:
            progress.last_fold = time()
        return len(found) == size

    def _set_aside(self, each: Sum, problem: Problem) -> None:
        self._done += each.ids
        self._aside[problem][each.address] += each.increase + each.decrease

    def _by_schema(self, sums: Iterable[Sum]) -> dict[str, list[Sum]]:
        found = defaultdict(list)
        for each in sums:
            try:
                address = steps.decode_address(each.address)
                each.key, each.tenant = self.contract.identify((address.key,))[0], address.tenant
            except (msgspec.DecodeError, InvalidKey):  # The primary key has another type now.
                self._set_aside(each, Problem.GONE)
                continue
            if (added := self.contract.places - address.places) < 0:
                self._set_aside(each, Problem.RANGE)
                continue
            if added:
                each.increase, each.decrease = each.increase * 10**added, each.decrease * 10**added
                each.address = address._replace(places=self.contract.places).encode()
            found[address.schema].append(each)
        return found

    def _is_in(self, schema: str) -> bool:
        """Whether the table's name means the one that the adder saw."""
        if self.state.connection.vendor != "postgresql" or not schema:
            return True
        facts = self.database.table(self.state, watch_of(self.contract).table)
        return facts is not None and facts.schema == schema

    def _with_rows(self, sums: list[Sum], table_exists: bool) -> dict[Key, list[Sum]]:
        """The sums by their row's own key, for the rows that belong to the adder's tenant."""
        contract, found = self.contract, defaultdict(list)
        rows: QuerySet[Any] = QuerySet(contract.model, using=self.database.alias)
        keys = [*{each.key for each in sums}] if table_exists else []
        tenant = [contract.tenant_lookup] if contract.scoped else []
        existing = steps.find_rows(contract, rows, keys, *tenant)
        for each in sums:
            row = existing.get(each.key)
            is_anyones = not contract.scoped or each.tenant is None
            if row and (is_anyones or canonical(registry.tenant_id(row[1])) == each.tenant):
                found[row[0]].append(each)
            else:
                self._set_aside(each, Problem.GONE)
        return found

    def _fold_sums(self, by_key: dict[Key, list[Sum]]) -> None:
        contract, features = self.contract, self.state.connection.features
        free = self.rows.select_for_update(
            skip_locked=True, no_key=features.has_select_for_no_key_update
        )
        locked = steps.find_rows(contract, free, [*by_key], contract.field.name)
        values = {key: contract.units_in(row[1]) for key, row in locked.items()}
        by_amount = defaultdict(list)
        for key in values:
            by_amount[sum(each.increase + each.decrease for each in by_key[key])].append(key)
        for units, keys in by_amount.items():
            for some in steps.chunks(keys):
                if self._write(some, units, values) is None:
                    self._done += [id for key in some for each in by_key[key] for id in each.ids]
                    continue
                for key in some:
                    for each in by_key[key]:
                        self._fold_alone(key, each, values)

    def _fold_alone(self, key: Key, each: Sum, values: dict[Key, int]) -> None:
        """If the sum fails, try its increases and its decreases apart: one may be harmless."""
        self._done += each.ids
        if self._write([key], each.increase + each.decrease, values):
            for units in (each.increase, each.decrease):
                if problem := self._write([key], units, values):
                    self._aside[problem][each.address] += units

    def _write(self, keys: Sequence[Key], units: int, values: dict[Key, int]) -> Problem | None:
        if not units:
            return None
        lowest, highest = self._range()
        # SQLite would turn the column into a float, and MySQL may cut it down.
        if not all(lowest <= values[key] + units <= highest for key in keys):
            return Problem.RANGE
        rows = self.rows.filter(pk__in=[steps.as_pk(key) for key in keys])
        try:
            with atomic(using=self.database.alias):
                add_to_column(self.contract, rows, units)
        except db.Error as error:
            if isinstance(error, _REFUSALS) or error.args[:1] == (_MYSQL_SIGNAL,):
                return Problem.REFUSED
            raise
        for key in keys:
            values[key] += units
        return None

    def _range(self) -> tuple[float, float]:
        column: Any = self.contract.field
        if self.contract.is_decimal:
            most = 10**column.max_digits - 1 if column.max_digits else float("inf")
            return -most, most
        return self.state.connection.ops.integer_field_range(column.get_internal_type())
