"""Loads a ``CachedRow`` or a ``CachedList`` with its compiled query."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from ..compat.connections import Connection
from ..compat.copies import make_ordinary
from ..compat.queries import Sql
from ..contracts.model_contract import MAX_LIST_ROWS, ModelContract
from ..exceptions import ListTooLong
from ..planning.dependency_keys import canonical
from ..planning.plans import OUT_OF_RANGE, Key, QueryPlan, row_limit, rows_of
from .instances import Layout, RowPrototype, list_copier
from .outcomes import Reason
from .refusals import report_refusal
from .source import LoadContext, Loaded, Source

Row = tuple[Any, ...]
CHANGED_MANAGER = (
    "Its manager's filters have changed, so they depend on something that the key doesn't hold. "
    "Use condition in its place."
)


class Unshared(NamedTuple):
    """The raw form of a value that is never stored, and so goes to one caller as it is."""

    value: Any

    def take(self) -> Any:
        return self.value


def fetch_rows(connection: Connection, sql: str, params: Sequence[Any]) -> list[Row]:
    with connection.cursor() as cursor:
        cursor.execute(sql, params)
        rows: list[Row] = cursor.fetchall()
    return rows


def run(connection: Connection, sql: Sql, parameters: Sequence[Any]) -> list[Row]:
    return fetch_rows(connection, sql.text, sql.bind(parameters))


def read_with_orm(
    contract: ModelContract, alias: str, tenant: object, key: Key, *, is_capped: bool = True
) -> Any:
    """The list, the row, or None for no row, from the contract's queryset."""
    rows = contract.shaped(rows_of(contract, tenant, key)).using(alias)
    is_whole = contract.is_list and not is_capped
    found = list(rows[: contract.limit if is_whole else row_limit(contract)])
    if not is_whole:
        _check_count(contract, len(found))
    return found if contract.is_list else next(iter(found), None)


def read_all_with_orm(
    contract: ModelContract, alias: str, tenant: object, keys: Sequence[Key]
) -> dict[Key, Any]:
    found = {key: read_with_orm(contract, alias, tenant, key, is_capped=False) for key in keys}
    return {key: value for key, value in found.items() if value is not None}


def _check_count(contract: ModelContract, count: int) -> None:
    if contract.is_row and count > 1:
        message = f"{contract.label} found more than one row for a key."
        raise contract.model.MultipleObjectsReturned(message)  # type: ignore[attr-defined]
    if count > MAX_LIST_ROWS:
        message = f"{contract.label} found over {MAX_LIST_ROWS} rows for a key. Set limit."
        raise ListTooLong(message)


class RowSource(Source):
    """The raw value is a tuple of rows, as the driver gave them."""

    plan: QueryPlan

    def __init__(self, plan: QueryPlan, alias: str) -> None:
        super().__init__(plan, alias)
        self.contract = plan.contract
        self.layout = Layout(plan.query, alias)
        self._has_binary = plan.query.selects_binary()
        self._has_links = bool(plan.linked_tables)

    def dependency_keys(self, context: LoadContext, key: Key) -> Sequence[bytes]:
        return self.plan.keys_before(self.plan.parameters(context.connection, context.tenant, key))

    def load(self, context: LoadContext, keys: Sequence[Key]) -> list[Loaded]:
        plan, connection = self.plan, context.connection
        if plan.manager_has_changed(connection):
            return self._load_unshared(context, keys)
        parameters = [plan.parameters(connection, context.tenant, key) for key in keys]
        loaded = []
        for values, rows in zip(parameters, self._fetch(connection, parameters), strict=True):
            linked: Sequence[bytes] = ()
            if self._has_links:
                # A probe would repeat the values that the manager gave when it was planned.
                fetch = partial(fetch_rows, connection) if plan.is_steady else None
                linked = plan.planned.keys_after(plan.query.sql.bind(values), rows, fetch)
            loaded.append(Loaded(rows, linked))
        return loaded

    def _load_unshared(self, context: LoadContext, keys: Sequence[Key]) -> list[Loaded]:
        report_refusal(self.contract, (), [CHANGED_MANAGER])
        found = read_all_with_orm(self.contract, self.alias, context.tenant, keys)
        raws = [Unshared(found[key]) if key in found else () for key in keys]
        return [Loaded(raw, refusal=Reason.UNCACHEABLE_QUERY) for raw in raws]

    def _fetch(self, connection: Connection, parameters: list[list[Any]]) -> list[tuple[Row, ...]]:
        """The rows for each key."""
        batched = self._batch(connection, parameters) if len(parameters) > 1 else {}
        found = []
        for index, values in enumerate(parameters):
            rows = batched.get(index)
            if rows is None:
                rows = run(connection, self.plan.one(connection, values), values)
            _check_count(self.contract, len(rows))
            found.append(tuple(self._portable(rows)))
        return found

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

    def _portable(self, rows: list[Row]) -> list[Row]:
        if self._has_binary:
            return [tuple([bytes(v) if type(v) is memoryview else v for v in row]) for row in rows]
        return rows

    def prepare(self, raw: Any) -> Callable[[], Any] | None:
        if type(raw) is Unshared:
            return raw.take
        if self.contract.is_list:
            return list_copier([RowPrototype(self.layout, row) for row in raw])
        return RowPrototype(self.layout, raw[0]).copy if raw else None

    def prepared_bytes(self, raw: Any, copy: Callable[[], Any]) -> int:
        return len(raw) * self.layout.prototype_bytes

    def read_plainly(self, context: LoadContext, keys: Sequence[Key]) -> dict[Key, Any]:
        plan, connection = self.plan, context.connection
        fetched = None
        if not plan.manager_has_changed(connection):
            with suppress(ListTooLong):
                parameters = [plan.parameters(connection, context.tenant, key) for key in keys]
                fetched = self._fetch(connection, parameters)
        if fetched is None:
            return read_all_with_orm(self.contract, self.alias, context.tenant, keys)
        copiers = dict(zip(keys, map(self.prepare, fetched), strict=True))
        found = {key: copy() for key, copy in copiers.items() if copy}
        for value in found.values():
            for instance in value if self.contract.is_list else [value]:
                make_ordinary(instance)
        return found
