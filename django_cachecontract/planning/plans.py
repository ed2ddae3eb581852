"""A contract prepared for one kind of database: its SQL, compiled once, and its dependencies."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

from django.db import models
from django.db.models import F, Q, QuerySet, Window
from django.db.models.functions import RowNumber
from django.db.models.lookups import In

from ..compat.connections import Connection
from ..compat.queries import Column, Compiled, Parameter, Sql, last_condition
from ..contracts import registry
from ..contracts.contract import Contract
from ..contracts.keys import KeyField
from ..contracts.model_contract import MAX_LIST_ROWS, ModelContract
from ..exceptions import InvalidContract
from .dependencies import Dependencies
from .dependency_keys import digest_of
from .tables import has_one_spelling, has_plain_lookup

Key = tuple[Any, ...]
_READS_THE_CLOCK = re.compile(
    r"\bCURRENT_(?:TIME|DATE)|_TIMESTAMP\(\)|\bNOW\(|'NOW'", re.IGNORECASE
)
MAX_LINKED_ROWS = 200
#: Stands for an integer that no column can hold, which SQLite would refuse. It matches no row.
OUT_OF_RANGE = 1e30


class Plan:
    """What every kind of contract needs for a load."""

    def __init__(self, contract: Contract, connection: Connection) -> None:
        self.contract = contract
        self.dependencies = Dependencies(contract, connection)
        self.watches = self.dependencies.watches
        #: Differs between releases whose entries must not be mixed.
        self.shape = digest_of(contract.version, *sorted(watch.id for watch in self.watches))
        self._tenant_field = registry.tenant_field() if contract.scoped else None

    def parameters(self, connection: Connection, tenant: object, key: Key) -> list[Any]:
        """The tenant and the key, as the database takes them."""
        return [_for_database(self._tenant_field, tenant, connection)]


class QueryPlan(Plan):
    contract: ModelContract

    def __init__(self, contract: ModelContract, connection: Connection) -> None:
        super().__init__(contract, connection)
        self._by_nulls: dict[tuple[bool, ...], tuple[Compiled, list[Any]]] = {}
        self._batches: dict[int, Sql] = {}
        self._probes: dict[tuple[Column, tuple[bool, ...]], Sql] = {}
        self.query, conditions = self._compiled(connection, (False,) * len(contract.key_fields))
        self._require_parameters()
        again = self.one(connection, [0] * (1 + len(contract.key_fields)))
        #: A manager that filters by ``timezone.now()`` gives other parameters every time.
        self._is_steady = repr(again.params) == repr(self.query.sql.params)
        if not self._is_steady or _READS_THE_CLOCK.search(self.query.sql.text):
            contract.bound_by_expiry()
        columns: list[Column | None] = [self.query.column_of(c) for c in conditions]
        self.dependencies.add_query(contract, self.query, [None] * (not contract.scoped) + columns)
        self.watches = self.dependencies.watches
        key_columns = columns[contract.scoped :]
        #: Where the key is in a result row, for sorting a batch's rows by key.
        self.key_places = [self.query.place_of(column) for column in key_columns if column]
        self.keys_have_one_spelling = all(
            has_one_spelling(part.field, connection) for part in contract.key_fields
        )
        self.can_batch = None not in self.key_places and all(
            has_plain_lookup(part.field) for part in contract.key_fields
        )
        held = [
            f"{f.attname}:{f.db_type(connection)}" for f in contract.model._meta.concrete_fields
        ]
        self.shape = digest_of(
            self.shape.hex(),
            self.query.sql.text,
            repr(self.query.sql.params) if self._is_steady else None,
            fingerprint(contract.loader),
            *held,
        )

    def _require_parameters(self) -> None:
        kept = {each.index for each in self.query.sql.params if type(each) is Parameter}
        for index, part in enumerate(self.contract.key_fields, 1):
            if index not in kept:
                raise InvalidContract(
                    "E001",
                    f"{self.contract.label} is keyed by {part.field.name!r}, whose exact lookup "
                    "rewrites its value on this database.",
                    "Key it by a plain column, or use a case-insensitive collation.",
                )

    def parameters(self, connection: Connection, tenant: object, key: Key) -> list[Any]:
        values = super().parameters(connection, tenant, key)
        for part, value in zip(self.contract.key_fields, key, strict=True):
            values.append(_for_database(part, value, connection))
        return values

    def one(self, connection: Connection, parameters: Sequence[Any]) -> Sql:
        return self._compiled(connection, _nulls(parameters))[0].sql

    def manager_has_changed(self, connection: Connection) -> bool:
        """Whether a named manager now filters by something other than what was planned."""
        if self.contract.declaration.manager is None:
            return False
        planned, now = self.query.sql, self.one(connection, [0] * (1 + len(self.key_places)))
        same_values = not self._is_steady or repr(now.params) == repr(planned.params)
        return not (same_values and now.text == planned.text)

    def probe(self, connection: Connection, parameters: Sequence[Any], column: Column) -> Sql:
        """SQL for a column's values in the key's rows, those that the condition hides included."""
        nulls = _nulls(parameters)
        if (column, nulls) not in self._probes:
            query, conditions = self._compiled(connection, nulls)
            self._probes[column, nulls] = query.distinct(column, conditions, MAX_LINKED_ROWS + 1)
        return self._probes[column, nulls]

    def many(
        self, connection: Connection, parameters: Sequence[Sequence[Any]]
    ) -> tuple[Sql, list[Any]]:
        """SQL for several keys of one tenant, and its parameters."""
        # Repeating the last key up to a power of two leaves few sizes to compile.
        size = 1 << (len(parameters) - 1).bit_length()
        padded = [*parameters, *[parameters[-1]] * (size - len(parameters))]
        values = [value for each in padded for value in each[1:]]
        is_reusable = None not in values and self.contract.declaration.manager is None
        if not (sql := self._batches.get(size) if is_reusable else None):
            sql = Compiled(self._batch(padded), connection).sql
            if is_reusable:
                self._batches[size] = sql
        return sql, [padded[0][0], *values]

    def _batch(self, parameters: Sequence[Sequence[Any]]) -> QuerySet[Any]:
        contract, fields = self.contract, self.contract.key_fields
        names = [part.field.attname for part in fields]
        keys = [
            [
                None if values[i] is None else Parameter(number * len(fields) + i, part.target)
                for i, part in enumerate(fields, 1)
            ]
            for number, values in enumerate(parameters)
        ]
        if len(names) == 1 and [None] not in keys:
            wanted = Q(In(F(names[0]), [key[0] for key in keys]))
        else:
            wanted = Q(*(Q(*zip(names, key, strict=True)) for key in keys), _connector=Q.OR)
        tenant = self._tenant_field and Parameter(0, self._tenant_field.target)
        rows = contract.shaped(rows_of(contract, tenant).filter(wanted))
        if contract.is_list:
            position = Window(RowNumber(), partition_by=names, order_by=list(contract.order_by))
            rows = rows.alias(cc_position=position).filter(cc_position__lte=row_limit(contract))
        return rows

    def _compiled(
        self, connection: Connection, nulls: tuple[bool, ...]
    ) -> tuple[Compiled, list[Any]]:
        contract = self.contract
        # A manager's filters may hold values of the moment, so it is asked on every load.
        if nulls in self._by_nulls and contract.declaration.manager is None:
            return self._by_nulls[nulls]
        filters: list[tuple[str, Any]] = []
        if self._tenant_field:
            filters.append((contract.tenant_lookup, Parameter(0, self._tenant_field.target)))
        for index, (part, null) in enumerate(zip(contract.key_fields, nulls, strict=True), 1):
            filters.append((part.field.attname, None if null else Parameter(index, part.target)))
        rows, conditions = contract.all_rows(), []
        for lookup in filters:
            rows = rows.filter(Q(lookup))
            conditions.append(last_condition(rows))
        rows = contract.shaped(rows)
        if not contract.loader:
            rows = rows[: row_limit(contract)]
        self._by_nulls[nulls] = result = (Compiled(rows, connection), conditions)
        return result


def plan_for(contract: Contract, connection: Connection) -> Plan:
    if isinstance(contract, ModelContract):
        return QueryPlan(contract, connection)
    return Plan(contract, connection)


def rows_of(contract: ModelContract, tenant: object, key: Key = ()) -> QuerySet[Any]:
    """The tenant's rows with this key, or all of the tenant's rows, before the condition."""
    lookups = [(part.field.attname, v) for part, v in zip(contract.key_fields, key, strict=False)]
    if contract.scoped:
        lookups.insert(0, (contract.tenant_lookup, tenant))
    return contract.all_rows().filter(Q(*lookups))


def row_limit(contract: ModelContract) -> int:
    """One more row than is allowed shows that there are too many."""
    return 2 if contract.is_row else contract.limit or MAX_LIST_ROWS + 1


def fingerprint(function: Callable[..., object] | None) -> str:
    """Changes when the function's own code does. It can't see the code that it calls."""

    def describe(code: object) -> object:
        if isinstance(code, frozenset):
            return sorted(map(repr, code))
        if isinstance(code, CodeType):
            return code.co_code, code.co_names, [describe(const) for const in code.co_consts]
        return code

    return repr(describe(getattr(function, "__code__", None)))


def _nulls(parameters: Sequence[Any]) -> tuple[bool, ...]:
    return tuple([value is None for value in parameters[1:]])


def _for_database(part: KeyField | None, value: Any, connection: Connection) -> Any:
    if part is None or value is None:
        return None
    if type(value) is int and isinstance(part.target, models.IntegerField) and part.clean_type:
        highest = 2**64 if connection.vendor == "mysql" else 2**63
        return value if -(2**63) <= value < highest else OUT_OF_RANGE
    return part.target.get_db_prep_value(value, connection)
