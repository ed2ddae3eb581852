"""Values that the application's own code computes: a function's, a loader's or a queryset's."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Sequence
from copy import deepcopy
from sys import getsizeof
from typing import Any

from django.apps import apps
from django.db import router
from django.db.models import Model

from ..compat.copies import Snapshot, mark_as_copy, origin_of
from ..compat.relations import link_peers
from ..context import current_scope
from ..contracts.contract import Contract
from ..contracts.sensitivity import access_data
from ..planning.plans import Key, Plan, QueryPlan, rows_of
from .instances import IMMUTABLE
from .observation import Computation, QueryPlanner
from .outcomes import Reason
from .rows import CHANGED_MANAGER, RowSource, Unshared, read_all_with_orm, read_with_orm
from .source import LoadContext, Loaded, Source

_COPIER_BYTES = 400


class RoutedElsewhere(Exception):
    """A cached result was read from a database that the routers wouldn't use for this caller."""

    def __init__(self, model: type[Model]) -> None:
        self.model = model


class Copier:
    """Gives each caller its own copy of a result, if the routers would send it the same way."""

    __slots__ = ("_pickled", "routes", "sensitive_contract", "value")

    def __init__(self, raw: bytes) -> None:
        stream = io.BytesIO(raw)
        value, routes = pickle.load(stream), pickle.load(stream)
        self.routes = {apps.get_model(label): alias for label, alias in routes}
        #: Set if the result holds access data, which the response didn't know when the read began.
        self.sensitive_contract: Contract | None = None
        is_shareable = type(value) in IMMUTABLE
        self.value: object = value if is_shareable else None
        self._pickled = None if is_shareable else raw

    def __call__(self) -> Any:
        if router.routers:
            for model, alias in self.routes.items():
                if router.db_for_write(model) != alias:
                    raise RoutedElsewhere(model)
        if self.sensitive_contract and (scope := current_scope.get()) and scope.observer:
            scope.observer.contract_used(self.sensitive_contract, None, False)
        return self.value if self._pickled is None else pickle.loads(self._pickled)


class ComputedSource(Source):
    """The raw value is two pickles: the result, then the database of each model that was read."""

    may_watch_any_table = False

    def __init__(self, plan: Plan, alias: str) -> None:
        super().__init__(plan, alias)
        self._planner = QueryPlanner(plan, may_watch_any_table=self.may_watch_any_table)

    def compute(self, context: LoadContext, key: Key) -> object:
        raise NotImplementedError

    def dependency_keys(self, context: LoadContext, key: Key) -> Sequence[bytes]:
        return ()

    def load(self, context: LoadContext, keys: Sequence[Key]) -> list[Loaded]:
        return [self._load(context, key) for key in keys]

    def _load(self, context: LoadContext, key: Key) -> Loaded:
        seen, plan = Computation(self._planner, context), self.plan
        if isinstance(plan, QueryPlan) and plan.manager_has_changed(context.connection):
            seen.refuse(Reason.UNCACHEABLE_QUERY, CHANGED_MANAGER)
        with seen.running():
            value = self.compute(context, key)
            # Pickling runs lazy querysets, so it is watched too.
            pickled = None if seen.refusal else self._pickle(value)
        raw: object
        if self.is_absent(value):
            raw = ()
        elif pickled is None or seen.refusal:
            raw = Unshared(value)
        else:
            routes = sorted((model._meta.label, alias) for model, alias in seen.routes.items())
            raw = pickled + pickle.dumps(routes, 5)
        return Loaded(raw, list(seen.dependency_keys), seen.refusal, seen.expires, seen.watches)

    def is_absent(self, value: object) -> bool:
        return False

    def _pickle(self, value: object) -> bytes:
        buffer = io.BytesIO()
        try:
            _CopyPickler(buffer, 5).dump(value)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            label = self.plan.contract.label
            raise TypeError(f"{label} computed a value that can't be pickled: {error}") from error
        return buffer.getvalue()

    def prepare(self, raw: Any) -> Callable[[], Any] | None:
        if isinstance(raw, Unshared):
            return raw.take
        if not raw:
            return None
        copier, contract = Copier(raw), self.plan.contract
        # Another process may have been the one to see what this contract reads.
        if contract.may_be_sensitive and any(access_data(model) for model in copier.routes):
            contract.sensitive = True
            copier.sensitive_contract = contract
        return copier

    def prepared_bytes(self, raw: Any, copy: Callable[[], Any]) -> int:
        return _COPIER_BYTES + getsizeof(getattr(copy, "value", None))

    def same(self, one: Any, other: Any) -> bool:
        return bool(one == other or value_in(one) == value_in(other))

    def read_plainly(self, context: LoadContext, keys: Sequence[Key]) -> dict[Key, Any]:
        found = {key: self.compute(context, key) for key in keys}
        return {key: value for key, value in found.items() if not self.is_absent(value)}


def value_in(raw: Any) -> object:
    """The result that a computed raw value stands for."""
    if isinstance(raw, Unshared):
        return raw.value
    return pickle.loads(raw) if raw else None


class ValueSource(ComputedSource):
    """For ``CachedValue``."""

    plan: QueryPlan

    def compute(self, context: LoadContext, key: Key) -> object:
        contract = self.plan.contract
        assert contract.loader
        rows = contract.shaped(rows_of(contract, context.tenant, key))
        return contract.loader(rows.using(self.alias))


class QuerySetSource(ComputedSource):
    """For rows and lists whose manager does more than SQL can: subclasses, prefetches and so on."""

    plan: QueryPlan
    #: What the manager reads is part of the contract, as a join is.
    may_watch_any_table = True

    def compute(self, context: LoadContext, key: Key) -> object:
        return read_with_orm(self.plan.contract, self.alias, context.tenant, key)

    def is_absent(self, value: object) -> bool:
        return value is None

    def prepare(self, raw: Any) -> Callable[[], Any] | None:
        copier = super().prepare(raw)
        if not isinstance(copier, Copier):
            return copier
        copier.routes = {}  # Django relates rows only within a database, which is the contract's.
        return (lambda: link_peers(copier())) if self.plan.contract.is_list else copier

    def same(self, one: Any, other: Any) -> bool:
        return _columns_in(value_in(one)) == _columns_in(value_in(other))

    def read_plainly(self, context: LoadContext, keys: Sequence[Key]) -> dict[Key, Any]:
        return read_all_with_orm(self.plan.contract, self.alias, context.tenant, keys)


def _columns_in(value: Any) -> object:
    """Instances are equal whenever their primary keys are, which says too little."""
    if isinstance(value, list):
        return list(map(_columns_in, value))
    if isinstance(value, Model):
        return type(value), [vars(value).get(f.attname) for f in value._meta.concrete_fields]
    return value


def source_for(plan: Plan, alias: str) -> Source:
    """The source of a ``CachedRow``, a ``CachedList`` or a ``CachedValue``."""
    assert isinstance(plan, QueryPlan)
    if plan.contract.loader:
        return ValueSource(plan, alias)
    return QuerySetSource(plan, alias) if plan.contract.needs_queryset else RowSource(plan, alias)


class _CopyPickler(pickle.Pickler):
    """Instances in a result come back as copies, which can't save old values."""

    def reducer_override(self, value: object) -> Any:
        if not isinstance(value, Model) or value._state.adding or origin_of(value) is not None:
            return NotImplemented
        return (*value.__reduce__(), None, None, _restore_copy)


def _restore_copy(instance: Model, state: dict[str, Any]) -> None:
    instance.__setstate__(state)  # type: ignore[attr-defined]
    held = {
        f.attname: state[f.attname] for f in instance._meta.concrete_fields if f.attname in state
    }
    mutable = {name: value for name, value in held.items() if isinstance(value, dict | list)}
    mark_as_copy(instance, Snapshot({**held, **deepcopy(mutable)}))
