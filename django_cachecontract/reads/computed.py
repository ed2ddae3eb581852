"""Values that a loader computes: what it may read, and what its result depends on."""

from __future__ import annotations

import io
import pickle
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from copy import deepcopy
from functools import partial
from sys import getsizeof
from typing import Any

from django.db import connections
from django.db.models import BooleanField, Model
from django.db.models.expressions import RawSQL

from ..backends.connection_state import ConnectionState
from ..backends.memory import Entry
from ..compat.copies import Snapshot, mark_as_copy
from ..contracts.contract import Contract
from ..exceptions import UndeclaredDependency
from ..planning.plans import Key, QueryPlan, rows_of
from ..planning.tables import tables_read
from .instances import IMMUTABLE
from .outcomes import Reason
from .source import LoadContext, Loaded, Source
from .source import computing as computing
from .sources import PlannedSource, ambient_manager

_UUID_BYTES = getsizeof(2**128)
#: Tells the rows that a loader was given from other reads of the same table.
_GIVEN_ROWS = "1 = 1 /* cached rows */"


class Computation:
    """Watches one run of a loader, as a database wrapper and through nested cached reads."""

    def __init__(self, source: Source, request: LoadContext) -> None:
        self.contract = source.plan.contract
        self.request = request
        self.dependencies = source.plan.dependencies
        self.dependency_keys: dict[bytes, None] = {}
        self.unfit: Reason | None = None
        self.expires = float("inf")

    def __call__(self, execute: Any, sql: Any, params: Any, many: bool, context: Any) -> Any:
        connection = context["connection"]
        if computing.get() is self and not ConnectionState.of(connection).internal:
            self._check(str(sql), connection.alias)
        return execute(sql, params, many, context)

    def _check(self, sql: str, alias: str) -> None:
        read = tables_read(sql)
        if read and alias != self.request.connection.alias:
            self.unfit = Reason.OTHER_DATABASE  # Perhaps a replica, and perhaps behind.
        given = sql.count(_GIVEN_ROWS)
        allowed = Counter({table: n * given for table, n in self.dependencies.tables.items()})
        if undeclared := sorted((read - allowed).keys() - self.dependencies.declared):
            raise UndeclaredDependency(
                f"{self.contract.label} read the table {undeclared[0]!r} beyond the rows that it "
                "was given. Name that table's model in depends."
            )

    def admit(self, inner: Contract, tenant: object, alias: str) -> None:
        """Refuse a nested read whose result would reach people that it isn't for."""
        outer, problem = self.contract, None
        if inner.scoped and (not outer.scoped or tenant != self.request.tenant):
            problem = "a tenant's data, but isn't keyed by that tenant"
        elif not set(inner.vary) <= set(outer.vary):
            problem = "data that varies, but doesn't vary in the same way"
        elif inner.sensitive and not outer.sensitive:
            problem = "sensitive data, but isn't sensitive itself"
        if problem:
            raise UndeclaredDependency(f"{outer.label} reads {inner.label}: {problem}.")
        if alias != self.request.connection.alias:
            self.unfit = Reason.OTHER_DATABASE
        elif inner.max_stale < outer.max_stale:
            self.unfit = Reason.LOOSER_BOUND

    def inherit(self, entry: Entry, unfit: Reason | None) -> None:
        self.dependency_keys.update(dict.fromkeys(entry.dependency_keys))
        self.expires = min(self.expires, entry.expires)
        self.unfit = self.unfit or unfit

    def refuse(self, reason: Reason) -> None:
        self.unfit = self.unfit or reason


class ComputedSource(PlannedSource):
    """The raw value is the pickled result."""

    def compute(self, request: LoadContext, key: Key) -> object:
        raise NotImplementedError

    def load(self, request: LoadContext, keys: Sequence[Key]) -> list[Loaded]:
        return [self._load(request, key) for key in keys]

    def _load(self, request: LoadContext, key: Key) -> Loaded:
        computation = Computation(self, request)
        with ExitStack() as stack:
            for connection in connections.all():
                # Connecting installs our permanent wrapper ahead of this one.
                stack.enter_context(connection.execute_wrapper(computation))
            stack.callback(computing.reset, computing.set(computation))
            # Pickling runs lazy querysets, so it is watched too.
            raw = self._pickle(self.compute(request, key))
        parameters = self.plan.parameters(request.connection, request.tenant, key)
        names = [
            *self.linked_keys(request.connection, parameters, ()),
            *computation.dependency_keys,
        ]
        return Loaded(raw, names, computation.unfit, computation.expires)

    def _pickle(self, value: object) -> bytes:
        buffer = io.BytesIO()
        try:
            _CopyPickler(buffer, 5).dump(value)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            label = self.plan.contract.label
            raise TypeError(f"{label} computed a value that can't be pickled: {error}") from error
        return buffer.getvalue()

    def prepare(self, raw: Any) -> Callable[[], Any]:
        value = pickle.loads(raw)
        return (lambda: value) if type(value) in IMMUTABLE else partial(pickle.loads, raw)

    def prepared_bytes(self, raw: Any, copy: Callable[[], Any]) -> int:
        # An immutable result is kept beside its pickle. It is flat, unless it is a UUID.
        return 0 if isinstance(copy, partial) else getsizeof(copy()) + _UUID_BYTES

    def same(self, one: Any, other: Any) -> bool:
        return bool(one == other or pickle.loads(one) == pickle.loads(other))

    def read_plainly(self, request: LoadContext, keys: Sequence[Key]) -> dict[Key, Any]:
        return {key: self.compute(request, key) for key in keys}


class ValueSource(ComputedSource):
    plan: QueryPlan

    def compute(self, request: LoadContext, key: Key) -> object:
        contract = self.plan.contract
        if self.plan.manager_has_changed(request.connection):
            raise ambient_manager(contract)
        rows = contract.shaped(rows_of(contract, request.tenant, key)).using(self.alias)
        assert contract.loader
        return contract.loader(rows.filter(RawSQL(_GIVEN_ROWS, (), BooleanField())))


class _CopyPickler(pickle.Pickler):
    """Instances in a result come back as cached copies, which save nothing old."""

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, Model) and not value._state.adding:
            return (*value.__reduce__(), None, None, _restore_copy)
        return NotImplemented


def _restore_copy(instance: Model, state: dict[str, Any]) -> None:
    instance.__setstate__(state)  # type: ignore[attr-defined]
    held = {
        f.attname: state[f.attname] for f in instance._meta.concrete_fields if f.attname in state
    }
    mutable = {name: value for name, value in held.items() if isinstance(value, dict | list)}
    mark_as_copy(instance, Snapshot({**held, **deepcopy(mutable)}))
