"""Which tables tell of a model's rows, and how their changes become events.

Writers report the columns that watches are keyed by. So each feed watches its table by the column
that leads to the tenant, and by the columns that hold the model's primary key.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from hashlib import blake2b
from secrets import token_hex
from typing import Any

from django.core.exceptions import FieldDoesNotExist, ValidationError
from django.db import ProgrammingError, router
from django.db.models import ForeignKey, Model, QuerySet

from ..contracts import registry
from ..contracts.keys import AnyField, concrete, stored_as
from ..contracts.queries_contract import default_tenant
from ..contracts.table_contract import TableContract
from ..contracts.tenancy import kind_of_id, path_to_tenant
from ..planning.changes import Change
from ..planning.dependency_keys import EVERYTHING
from ..planning.tables import table_name
from ..planning.watches import Watch
from .event import Event
from .registry import Subscriber

LOOKUP_CHUNK = 500
_EVERYTHING = EVERYTHING.hex()
#: The primary keys that changed, or None for any, by the value of a feed's tenant field.
Groups = dict[Any, Any]


class Feed:
    """One table whose changes say which of ``model``'s rows to read again."""

    def __init__(
        self,
        model: type[Model],
        table: type[Model],
        keys: Sequence[AnyField],
        steps: Sequence[AnyField],
        reads: tuple[str, ...] | None = None,
    ) -> None:
        """``keys`` hold the model's primary key in ``table``. ``steps`` lead to the tenant's id."""
        self.model, self.label = model, model._meta.label
        #: Where the tenant isn't in the table: a model to ask, its field to match, and the way on.
        self._lookup: tuple[Any, str, str] | None = None
        names = [step.name for step in steps]
        if steps and steps[0].model is not table:
            self._lookup, steps = (model, "pk", "__".join(names)), keys
        elif steps[1:] and isinstance(first := steps[0], ForeignKey):
            self._lookup = first.related_model, first.target_field.name, "__".join(names[1:])
        self.table = table_name(table._meta.db_table)
        self.key_columns = [_column(key) for key in keys]
        self.tenant_column = _column(steps[0]) if steps else None
        columns = dict.fromkeys(filter(None, [self.tenant_column, *self.key_columns]))
        self.watch = Watch(self.table, tuple(columns), reads)
        self._parsers = [_parser(key) for key in keys]
        self._parse_tenant = _parser(steps[0]) if steps else _unknown

    def groups(self, change: Change) -> Groups:
        columns, rows = change.columns, change.rows
        if len(rows) == len(self._parsers) == 1:  # Most changes, so it is worth a short way.
            try:
                row, column = rows[0], self.tenant_column
                value = None if column is None else row[columns.index(column)]
                pk = self._parsers[0](row[columns.index(self.key_columns[0])])
                return {None if value is None else self._parse_tenant(value): {pk: None}}
            except (ValueError, ValidationError):
                pass
        tenants: list[Any] = [None] * len(rows)
        if self.tenant_column in columns:
            place, parse = columns.index(self.tenant_column), self._parse_tenant
            with suppress(ValueError, ValidationError):
                tenants = [None if row[place] is None else parse(row[place]) for row in rows]
        try:
            parts = [
                [parse(row[place]) for row in rows]
                for place, parse in zip(
                    map(columns.index, self.key_columns), self._parsers, strict=True
                )
            ]
        except (ValueError, ValidationError):  # The keys weren't reported, or can't be read.
            return dict.fromkeys(tenants or [None])
        if not parts:
            return {None: None}
        found: Groups = {}
        pks = parts[0] if len(parts) == 1 else zip(*parts, strict=True)
        for tenant, pk in zip(tenants, pks, strict=True):
            found.setdefault(tenant, {})[pk] = None
        return found

    def tenants(self, alias: str, values: set[Any]) -> dict[Any, Any]:
        """The tenant that each value of the first step leads to now, if it still leads to one."""
        if self._lookup is None:
            return {value: value for value in values}
        start, target, lookup = self._lookup
        wanted = [*values - {None}]
        found: dict[Any, Any] = {}
        for at in range(0, len(wanted), LOOKUP_CHUNK):
            among = {f"{target}__in": wanted[at : at + LOOKUP_CHUNK]}
            rows: QuerySet[Any] = QuerySet(start, using=alias).filter(**among).order_by()
            with suppress(ProgrammingError):  # The table is only in tenants' own schemas.
                found.update(rows.values_list(target, lookup))
        return found


class MoveFeed(Feed):
    """A table on the way to the tenant. When its row moves, so do the rows that point to it."""

    def __init__(self, model: type[Model], steps: Sequence[AnyField]) -> None:
        table = steps[0].model
        super().__init__(model, table, table._meta.pk_fields, steps, (_column(steps[0]),))

    def groups(self, change: Change) -> Groups:
        if change.verb == "DELETE" or not self.watch.affected_by(change.changed):
            return {}
        found = super().groups(change)
        if self.tenant_column not in change.columns:
            return {None: None}
        if None in found.values():
            return found if len(found) > 1 else {}
        owners = defaultdict(list)
        for tenant, pks in found.items():
            for pk in pks:
                owners[pk].append(tenant)
        return dict.fromkeys(tenant for each in owners.values() if each[1:] for tenant in each)


def _column(field: AnyField) -> str:
    return str(field.column).lower()


def _unknown(value: object) -> Any:
    raise ValueError("Its text in the outbox differs between databases.")


def _parser(field: AnyField) -> Callable[[Any], Any]:
    """What turns a value in the outbox into the model's own."""
    target = stored_as(field)
    is_plain = kind_of_id(target) or target.get_internal_type() in ("DateField", "BooleanField")
    return target.to_python if is_plain else _unknown


def _tenant_steps(model: type[Model]) -> list[AnyField]:
    """The fields that lead to the tenant's id: as a contract names them, or the shortest way."""
    tenants = registry.tenant_model()
    for contract in registry.contracts().values():
        if isinstance(contract, TableContract) and contract.scoped:  # noqa: SIM102
            if concrete(contract.model) is concrete(model):
                path = contract.tenant_lookup
                break
    else:
        path = (tenants and path_to_tenant(model, tenants)) or default_tenant(model) or ""
    steps: list[AnyField] = []
    for name in filter(None, path.split("__")):
        try:
            field: Any = model._meta.pk if name == "pk" else model._meta.get_field(name)
        except (FieldDoesNotExist, AttributeError):  # The path in DEFAULTS is for other models.
            return []
        steps.append(field)
        model = field.related_model
    if steps and isinstance(last := steps[-1], ForeignKey) and not last.target_field.primary_key:
        steps.append(last.related_model._meta.pk)
    if (
        steps[1:]
        and steps[-1] is getattr(steps[-2], "target_field", None)
        and steps[-1].primary_key
    ):
        steps.pop()  # The foreign key holds the id already.
    return steps


def _feeds_of(model: type[Model]) -> Iterator[Feed]:
    own, steps = concrete(model), _tenant_steps(model)
    for table in [own, *own._meta.get_parent_list()]:
        keys = table._meta.pk_fields
        # A second parent's rows have primary keys of their own.
        shares_keys = stored_as(keys[0]) is stored_as(own._meta.pk_fields[0])
        yield Feed(model, table, keys, steps) if shares_keys else Feed(model, table, [], [])
    for relation in own._meta.many_to_many:
        through: Any = relation.remote_field.through
        if through._meta.auto_created:
            key = through._meta.get_field(relation.m2m_field_name())
            yield Feed(model, through, [key], steps)
    for position in range(1, len(steps)):
        if not steps[position].primary_key:
            yield MoveFeed(model, steps[position:])


class Feeds:
    """Everything that one subscriber hears of in one database."""

    def __init__(self, subscriber: Subscriber, alias: str) -> None:
        self.alias = alias
        self.models = [model for model in subscriber.models if _may_be_in(alias, model)]
        self._by_table: dict[str, list[Feed]] = {}
        for model in self.models:
            for feed in _feeds_of(model):
                self._by_table.setdefault(feed.table, []).append(feed)
        self.watches = {feed.watch for feeds in self._by_table.values() for feed in feeds}

    def any_row(self) -> list[Event]:
        """For a gap. A later attempt covers more changes, so each attempt has new ids."""
        return [
            Event(id=token_hex(16), database=self.alias, model=model, tenant=None, pks=None)
            for model in self.models
        ]

    def events(self, changes: Iterable[tuple[int, Change]]) -> dict[int, list[Event]]:
        """By outbox id, for the changes that concern the subscriber."""
        found: dict[int, list[Event]] = {}
        heard: dict[Feed, list[tuple[int, Groups]]] = {}
        for outbox_id, change in changes:
            if _EVERYTHING in change.names:
                found[outbox_id] = self.any_row()
            for feed in self._by_table.get(change.table, ()):
                heard.setdefault(feed, []).append((outbox_id, feed.groups(change)))
        for feed, listed in heard.items():
            tenants = feed.tenants(self.alias, {value for _, groups in listed for value in groups})
            for outbox_id, groups in listed:
                for tenant, pks in _by_tenant(groups, tenants).items():
                    found.setdefault(outbox_id, []).append(
                        self._event(feed, outbox_id, tenant, pks)
                    )
        return found

    def _event(self, feed: Feed, outbox_id: int, tenant: Any, pks: Any) -> Event:
        pks = pks and tuple(pks)
        content = ascii((outbox_id, feed.label, tenant, pks)).encode()
        event_id = blake2b(content, digest_size=16).hexdigest()
        return Event(id=event_id, database=self.alias, model=feed.model, tenant=tenant, pks=pks)


def _by_tenant(groups: Groups, tenants: dict[Any, Any]) -> Groups:
    merged: Groups = {}
    for value, pks in groups.items():
        if pks is None:
            merged[tenants.get(value)] = None
        elif (known := merged.setdefault(tenants.get(value), {})) is not None:
            known.update(pks)
    return merged


def _may_be_in(alias: str, model: type[Model]) -> bool:
    return router.db_for_write(model) == alias or router.allow_migrate_model(alias, model)
