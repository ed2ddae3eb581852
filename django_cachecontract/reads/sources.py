"""Where a missing value comes from: a contract's compiled query."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from ..compat.connections import Connection
from ..compat.copies import make_ordinary
from ..compat.queries import Sql
from ..contracts.contract import Contract
from ..contracts.model_contract import MAX_LIST_ROWS
from ..exceptions import ListTooLong, UndeclaredDependency
from ..planning.dependencies import Linked
from ..planning.dependency_keys import canonical
from ..planning.plans import MAX_LINKED_ROWS, OUT_OF_RANGE, Key, Plan, QueryPlan
from .instances import Layout, RowPrototype, list_copier
from .source import LoadContext
from .source import Loaded as Loaded
from .source import Source as Source

Row = tuple[Any, ...]


Request = LoadContext


class PlannedSource(Source):
    """Loads values whose dependencies a contract's plan knows."""

    def __init__(self, plan: Plan, alias: str) -> None:
        super().__init__(plan, alias)
        self._tenant_keys = lru_cache(maxsize=1_024)(self._keys_for_tenant)

    def dependency_keys(self, context: LoadContext, key: Key) -> Sequence[bytes]:
        parameters = self.plan.parameters(context.connection, context.tenant, key)
        found = [*self._tenant_keys(parameters[0])]
        for pinned in self.plan.dependencies.pinned:
            if len(pinned.parameters) > 1 and pinned.parameters[0] != 0:
                found += pinned.names(parameters)[1:]
            elif any(pinned.parameters):
                found.append(pinned.exact_key(parameters))
        return found

    def _keys_for_tenant(self, tenant: object) -> list[bytes]:
        found = []
        for pinned in self.plan.dependencies.pinned:
            found.append(pinned.watch.key())
            if pinned.parameters[:1] == (0,):
                found.append(pinned.watch.key([canonical(tenant)]))
        return found

    def linked_keys(
        self, connection: Connection, parameters: list[Any], rows: Sequence[Row]
    ) -> list[bytes]:
        names: list[bytes] = []
        for link in self.plan.dependencies.linked:
            values = self._linked_values(connection, parameters, rows, link)
            if values is not None and len(values) <= MAX_LINKED_ROWS:
                names.append(link.watch.key())
                names += [link.watch.key([canonical(v)]) for v in values if v is not None]
            else:
                names += link.fallback.names(parameters)
        return names

    def _linked_values(
        self, connection: Connection, parameters: list[Any], rows: Sequence[Row], link: Linked
    ) -> set[Any] | None:
        plan = self.plan
        assert isinstance(plan, QueryPlan)
        # Rows that didn't come back matter too, unless the join can't be what hid them.
        if link.place is not None and (link.only_selected or (rows and plan.contract.is_row)):
            return {row[link.place] for row in rows}
        if link.fallback.parameters:
            return None
        probe = plan.probe(connection, parameters, link.source)
        return {value for (value,) in run(connection, probe, parameters)}


def ambient_manager(contract: Contract) -> UndeclaredDependency:
    return UndeclaredDependency(
        f"{contract.label} names a manager whose filters have changed since its first use, so "
        "they depend on something that the key doesn't hold. Use condition in its place."
    )


def run(connection: Connection, sql: Sql, parameters: Sequence[Any]) -> list[Row]:
    with connection.cursor() as cursor:
        cursor.execute(sql.text, sql.bind(parameters))
        rows: list[Row] = cursor.fetchall()
    return rows


class RowSource(PlannedSource):
    """For ``CachedRow`` and ``CachedList``. The raw value is a tuple of rows."""

    plan: QueryPlan

    def __init__(self, plan: QueryPlan, alias: str) -> None:
        super().__init__(plan, alias)
        self.contract = plan.contract
        self.layout = Layout(plan.query, alias)
        self._has_binary = plan.query.selects_binary()

    def load(self, context: LoadContext, keys: Sequence[Key]) -> list[Loaded]:
        plan, connection = self.plan, context.connection
        if plan.manager_has_changed(connection):
            raise ambient_manager(self.contract)
        parameters = [plan.parameters(connection, context.tenant, key) for key in keys]
        batched = self._batch(connection, parameters) if len(keys) > 1 else {}
        loaded = []
        for index, values in enumerate(parameters):
            rows = batched.get(index)
            if rows is None:
                rows = run(connection, plan.one(connection, values), values)
            self._check_count(len(rows))
            rows = self._portable(rows)
            loaded.append(Loaded(tuple(rows), self.linked_keys(connection, values, rows)))
        return loaded

    def _batch(self, connection: Connection, parameters: list[list[Any]]) -> dict[int, list[Row]]:
        """One query for many keys. Leaves out those whose rows it can't tell apart."""
        plan = self.plan
        places = [place for place in plan.key_places if place is not None]
        exact = plan.keys_have_one_spelling
        if not (plan.can_batch and (exact or self.contract.is_row)):
            return {}
        if any(value is OUT_OF_RANGE for values in parameters for value in values):
            return {}
        by_key: dict[tuple[str | None, ...], list[Row]] = {}
        for row in run(connection, *plan.many(connection, parameters)):
            by_key.setdefault(tuple([canonical(row[place]) for place in places]), []).append(row)
        found = {}
        for index, values in enumerate(parameters):
            rows = by_key.get(tuple(map(canonical, values[1:])), [])
            # Otherwise only the database can say whether another spelling matched.
            if rows or exact or not by_key:
                found[index] = rows
        return found

    def _check_count(self, count: int) -> None:
        contract = self.contract
        if contract.is_row and count > 1:
            message = f"{contract.label} found more than one row for a key."
            raise contract.model.MultipleObjectsReturned(message)  # type: ignore[attr-defined]
        if count > MAX_LIST_ROWS:
            message = f"{contract.label} found over {MAX_LIST_ROWS} rows for a key. Set limit."
            raise ListTooLong(message)

    def _portable(self, rows: list[Row]) -> list[Row]:
        if self._has_binary:
            return [tuple([bytes(v) if type(v) is memoryview else v for v in row]) for row in rows]
        return rows

    def prepare(self, raw: Any) -> Callable[[], Any] | None:
        if self.contract.is_list:
            return list_copier([RowPrototype(self.layout, row) for row in raw])
        return RowPrototype(self.layout, raw[0]).copy if raw else None

    def prepared_bytes(self, raw: Any, copy: Callable[[], Any]) -> int:
        return len(raw) * self.layout.prototype_bytes

    def read_plainly(self, context: LoadContext, keys: Sequence[Key]) -> dict[Key, Any]:
        loaded = zip(keys, self.load(context, keys), strict=True)
        copiers = {key: self.prepare(result.raw) for key, result in loaded}
        found = {key: copy() for key, copy in copiers.items() if copy}
        for value in found.values():
            for instance in value if self.contract.is_list else [value]:
                make_ordinary(instance)
        return found
