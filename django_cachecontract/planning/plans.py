"""A contract prepared for one kind of database: its SQL, compiled once, and its watches."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import cached_property, lru_cache, partial
from types import CodeType
from typing import Any

from django.conf import settings
from django.db import models
from django.db.models import F, Model, Q, QuerySet, Window
from django.db.models.functions import RowNumber
from django.db.models.lookups import In
from django.utils import timezone, translation

from ..compat.connections import Connection
from ..compat.queries import Compiled, Parameter, Sql, last_column_filtered
from ..contracts import registry
from ..contracts.contract import Contract
from ..contracts.keys import KeyField, concrete
from ..contracts.model_contract import MAX_LIST_ROWS, ModelContract
from ..exceptions import InvalidContract
from .dependency_keys import DependencyKey, Value, canonical, digest_of
from .planner import Refusal, plan_query
from .tables import has_one_spelling, has_plain_lookup, table_name
from .watches import Watch, watches_of

Key = tuple[Any, ...]
#: Finds the clock in raw SQL too, which the planner doesn't look into.
_READS_THE_CLOCK = re.compile(
    r"\bCURRENT_(?:TIME|DATE)|_TIMESTAMP\(\)|\bNOW\(|'NOW'", re.IGNORECASE
)
#: Stands for an integer that no column can hold, which SQLite would refuse. It matches no row.
OUT_OF_RANGE = 1e30


class Plan:
    """What every kind of contract needs for a load."""

    def __init__(self, contract: Contract, connection: Connection) -> None:
        self.contract = contract
        declared = [each for model in _with_implied(contract) for each in with_parents(model)]
        whole = {_whole_table(model, connection, contract) for model in declared}
        #: The keys of any write to a table in ``depends``, for reads that can't be looked into.
        self.declared_keys: list[DependencyKey] = sorted(
            key for watch in whole for key in watch.keys_read([()])
        )
        self.declared_tables = frozenset(watch.table for watch in whole)
        self.watches = self._declared = frozenset(whole)
        if contract.is_computed:
            self.watches = self.watches.union(*(fixed_watches(m, connection) for m in declared))
        #: Differs between releases whose entries must not be mixed.
        self.shape = digest_of("2", contract.version, *sorted(watch.id for watch in self.watches))


class QueryPlan(Plan):
    contract: ModelContract

    def __init__(self, contract: ModelContract, connection: Connection) -> None:
        super().__init__(contract, connection)
        self._tenant_field = registry.tenant_field() if contract.scoped else None
        self._by_nulls: dict[tuple[bool, ...], Sql] = {}
        self._batches: dict[int, Sql] = {}
        self._no_nulls = (False,) * len(contract.key_fields)
        #: The SQL that its manager gave at first, by language.
        self._first_sql: dict[str | None, Sql] = {}
        self._manager_has_changed = False
        language = translation.override(settings.LANGUAGE_CODE)
        with language if contract.needs_queryset else nullcontext(), timezone.override(None):
            rows, key_columns = self._rows(self._no_nulls)
            self.query = Compiled(rows, connection)
            self.planned = plan_query(
                rows.query, connection, None, all_columns=contract.is_computed
            )
            again = self._compile(connection, self._no_nulls)
            self._first_sql[self._language()] = self.query.sql
        self._require_parameters()
        #: A manager that filters by ``timezone.now()`` gives other parameters every time.
        self.is_steady = repr(again.params) == repr(self.query.sql.params)
        reads_clock = self.planned.refusal is Refusal.CLOCK
        if reads_clock or not self.is_steady or _READS_THE_CLOCK.search(self.query.sql.text):
            contract.bound_by_expiry()
        self.watches |= self.planned.watches
        #: Where the key is in a result row, for sorting a batch's rows by key.
        self.key_places = [self.query.place_of(column) for column in key_columns]
        self.keys_have_one_spelling = all(
            has_one_spelling(part.field, connection) for part in contract.key_fields
        )
        self.can_batch = None not in self.key_places and all(
            has_plain_lookup(part.field) for part in contract.key_fields
        )
        self.shape = digest_of(
            self.shape.hex(),
            self.query.sql.text,
            repr(self.query.sql.params) if self.is_steady else None,
            fingerprint(contract.loader),
            *sorted(watch.id for watch in self.watches),
            *(f"{f.attname}:{f.db_type(connection)}" for f in contract.model._meta.concrete_fields),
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

    @cached_property
    def pinned(self) -> list[tuple[Watch, tuple[int, ...]]]:
        """The watches whose values are parameters, each with which parameters they are."""
        params = self.query.sql.params
        found = [(w, tuple(params[at].index for at in pins)) for w, pins in self.planned.exact]
        return found + [(watch, ()) for watch in self._declared]

    def keys_before(self, parameters: Sequence[Any]) -> list[DependencyKey]:
        """The planner's ``keys_before()``, with what a tenant's entries share worked out once."""
        found: list[DependencyKey] = []
        for watch, indexes in self.pinned:
            values = [canonical(parameters[index]) for index in indexes]
            is_tenants = indexes == (0,)
            found += _keys_read(watch, *values[: is_tenants or len(values) > 1])
            if values and not is_tenants:
                found.append(watch.key(values))
        return found

    @property
    def linked_tables(self) -> set[str]:
        """The joined tables whose rows are known only once the query has run."""
        return {step.link.watch.table for step in self.planned.steps if step.link}

    @property
    def joins_can_hide_rows(self) -> bool:
        """Whether a write to one of the linked tables can give a key a row."""
        links = [step.link for step in self.planned.steps if step.link]
        return any(link.place is None or link.one_row_if is not None for link in links)

    def tenant_parameter(self, connection: Connection, tenant: object) -> Any:
        return _for_database(self._tenant_field, tenant, connection)

    def parameters(self, connection: Connection, tenant: object, key: Key) -> list[Any]:
        """The tenant, or None, and then the key, as the database takes them."""
        values = [self.tenant_parameter(connection, tenant)]
        for part, value in zip(self.contract.key_fields, key, strict=True):
            values.append(_for_database(part, value, connection))
        return values

    def one(self, connection: Connection, parameters: Sequence[Any]) -> Sql:
        """SQL for one key."""
        nulls = tuple([value is None for value in parameters[1:]])
        # A manager's filters may hold values of the moment, so it is asked on every load.
        if nulls not in self._by_nulls or self.contract.uses_manager:
            self._by_nulls[nulls] = self._compile(connection, nulls)
        return self._by_nulls[nulls]

    def manager_has_changed(self, connection: Connection) -> bool:
        """Whether its manager has ever filtered by something other than it did at first."""
        if self.contract.uses_manager and not self._manager_has_changed:
            now = self._compile(connection, self._no_nulls)
            first = self._first_sql.setdefault(self._language(), now)
            same_values = not self.is_steady or repr(now.params) == repr(first.params)
            self._manager_has_changed |= not (same_values and now.text == first.text)
        return self._manager_has_changed

    def _language(self) -> str | None:
        follows = self.contract.needs_queryset and "locale" in self.contract.vary
        return translation.get_language() if follows else None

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
            any_key = Q(In(F(names[0]), [key[0] for key in keys]))
        else:
            any_key = Q(*(Q(*zip(names, key, strict=True)) for key in keys), _connector=Q.OR)
        tenant = self._tenant_field and Parameter(0, self._tenant_field.target)
        rows = contract.shaped(rows_of(contract, tenant).filter(any_key))
        if contract.is_list:
            position = Window(RowNumber(), partition_by=names, order_by=list(contract.order_by))
            rows = rows.alias(cc_position=position).filter(cc_position__lte=row_limit(contract))
        return rows

    def _compile(self, connection: Connection, nulls: tuple[bool, ...]) -> Sql:
        return Compiled(self._rows(nulls)[0], connection).sql

    def _rows(self, nulls: tuple[bool, ...]) -> tuple[QuerySet[Any], list[Any]]:
        """The query for one key, and the columns that the key is compared with."""
        contract, columns = self.contract, []
        rows = contract.all_rows()
        if self._tenant_field:
            rows = rows.filter(Q((contract.tenant_lookup, Parameter(0, self._tenant_field.target))))
        for index, (part, null) in enumerate(zip(contract.key_fields, nulls, strict=True), 1):
            value = None if null else Parameter(index, part.target)
            rows = rows.filter(Q((part.field.attname, value)))
            columns.append(last_column_filtered(rows))
        rows = contract.shaped(rows)
        return rows if contract.loader else rows[: row_limit(contract)], columns


@lru_cache(maxsize=10_000)
def _keys_read(watch: Watch, *values: Value) -> tuple[DependencyKey, ...]:
    return tuple(dict.fromkeys(watch.keys_read([values])))


def plan_for(contract: Contract, connection: Connection) -> Plan:
    if isinstance(contract, ModelContract):
        return QueryPlan(contract, connection)
    return Plan(contract, connection)


def fixed_watches(model: type[Model], connection: Connection) -> frozenset[Watch]:
    """The watches that serve any query of the model's own table."""
    one_spelling = partial(has_one_spelling, connection=connection)
    return watches_of(model, one_spelling, registry.tenant_column_of(model))


def with_parents(model: type[Model]) -> list[type[Model]]:
    """The models whose tables hold one row's columns."""
    return [concrete(model), *concrete(model)._meta.get_parent_list()]


def _whole_table(model: type[Model], connection: Connection, contract: Contract) -> Watch:
    if contract.is_computed:
        return next(watch for watch in fixed_watches(model, connection) if not watch.columns)
    return Watch(table_name(model._meta.db_table), ())


def _with_implied(contract: Contract) -> Iterator[type[Model]]:
    """The models in ``depends``, those on their paths, and the many-to-many tables between."""
    named = [*contract.depends, *filter(None, [contract.model])]
    for model, path in contract.depends.items():
        yield model
        yield from (field.model for field in path)
    for model in named if contract.depends else ():
        for field in model._meta.many_to_many:
            through = field.remote_field.through
            if field.related_model in named and through and through._meta.auto_created:
                yield through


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


def _for_database(part: KeyField | None, value: Any, connection: Connection) -> Any:
    if part is None or value is None:
        return None
    if type(value) is int and isinstance(part.target, models.IntegerField) and part.clean_type:
        highest = 2**64 if connection.vendor == "mysql" else 2**63
        return value if -(2**63) <= value < highest else OUT_OF_RANGE
    return part.target.get_db_prep_value(value, connection)
