"""The plans of one database's contracts, and the watches that this release needs there."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Iterable

from ..backends.connection_state import ConnectionState
from ..compat.connections import Connection
from ..contracts import registry
from ..contracts.contract import Contract
from ..contracts.model_contract import ModelContract
from ..planning.plans import Plan, plan_for
from ..planning.tables import table_name
from ..planning.watches import Watch

logger = logging.getLogger("django_cachecontract")

WatchSource = Callable[[Connection], Iterable[Watch]]
#: Watches that belong to no plan. For each source, whether its tables have outside writers.
watch_sources: dict[WatchSource, bool] = {}
_sources_revision = 0


def add_watch_source(source: WatchSource, *, outside_writers: bool = False) -> None:
    """Have each database watch what ``source`` gives for it. Call again when that has changed."""
    global _sources_revision
    watch_sources[source] = outside_writers
    _sources_revision += 1


class Plans:
    """A plan that compiles SQL takes a millisecond, so it waits until its table is read or written.

    That loses no write: a contract caches only once its watches are listed for every writer.
    """

    def __init__(self, watch: Callable[[Collection[Watch]], None]) -> None:
        self._watch = watch
        self._plans: dict[Contract, Plan] = {}
        #: The contracts that have no plan yet, under each table that they are known to read.
        self._waiting: dict[str, list[Contract]] = {}
        self._revision: object = None

    def get(self, contract: Contract, state: ConnectionState) -> Plan:
        if (plan := self._plans.get(contract)) is None:
            plan = self._make(contract, state)
            self._watch(plan.watches)
        return plan

    def follow_registry(self, state: ConnectionState) -> None:
        revision = (registry.revision, _sources_revision)
        if revision == self._revision:
            return
        current = set(registry.contracts().values())
        self._plans = {c: plan for c, plan in self._plans.copy().items() if c in current}
        waiting: dict[str, list[Contract]] = {}
        quick = []
        for contract in current - self._plans.keys():
            if isinstance(contract, ModelContract):
                for table in _tables_of(contract):
                    waiting.setdefault(table, []).append(contract)
            else:
                quick.append(contract)
        self._make_all(quick, state)
        with state.untracked():
            self._watch([watch for source in watch_sources for watch in source(state.connection)])
        self._waiting, self._revision = waiting, revision

    def prepare_write(self, state: ConnectionState, table: str) -> None:
        """Know the table's watches even if the database's list hasn't been read yet."""
        if contracts := self._waiting.get(table):
            self._make_all(contracts, state)
            self._waiting.pop(table, None)

    def complete(self, state: ConnectionState) -> None:
        """Plan every contract, so that all of this release's watches are known."""
        if waiting := self._waiting.copy():
            self._make_all({c for contracts in waiting.values() for c in contracts}, state)
            for table in waiting:
                self._waiting.pop(table, None)

    def have_outside_writers(self) -> bool:
        return any(contract.outside_writers for contract in self._plans)

    def _make_all(self, contracts: Collection[Contract], state: ConnectionState) -> None:
        watches: set[Watch] = set()
        for contract in contracts:
            try:
                watches |= (self._plans.get(contract) or self._make(contract, state)).watches
            except Exception:
                # A write must not fail for a contract that can't be planned. Reading the contract
                # plans it again, and then either raises this error or lists its watches.
                logger.debug("%s can't be planned yet.", contract.label, exc_info=True)
        self._watch(watches)

    def _make(self, contract: Contract, state: ConnectionState) -> Plan:
        with state.untracked():
            return self._plans.setdefault(contract, plan_for(contract, state.connection))


def _tables_of(contract: ModelContract) -> set[str]:
    models = [contract.model, *contract.models_held(), *contract.depends]
    models += [step.related_model for step in contract.tenant_path]
    return {
        table_name(each._meta.db_table)
        for model in models
        for each in [model, *model._meta.get_parent_list()]
    }
