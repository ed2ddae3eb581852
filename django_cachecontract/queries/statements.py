"""What the database would be sent, as a cache key, and what is known of each text of SQL."""

from __future__ import annotations

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from hashlib import blake2b
from ipaddress import IPv4Address, IPv6Address
from typing import Any
from uuid import UUID

from ..contracts.keys import AnyField
from ..planning.planner import QueryDependencies
from ..reads.reader import Reader
from .records import ShapeRecord

MAX_PARAMETERS, MAX_PARAMETER_BYTES = 2_000, 100_000
_SPELLED_BY_REPR = frozenset(
    {type(None), bool, int, float, str, bytes, Decimal, UUID, date, timedelta}
    | {IPv4Address, IPv6Address}
)


@dataclass(slots=True, eq=False)
class Shape:
    """One text of SQL, on one database."""

    sql: str
    alias: str
    tables: frozenset[str]
    record: ShapeRecord
    reader: Reader[Any]
    dependencies: QueryDependencies
    #: Why it is never cached, in words for the admin.
    refusal: str | None = None
    #: The fields that the plan took to have one spelling for each value.
    exact_fields: Sequence[AnyField] = ()
    #: For each table whose rows belong to tenants, the parameter that names the tenant, if any.
    tenant_places: Sequence[int | None] = ()
    #: Stored results since the last hit.
    cold_streak: int = 0
    #: Reads that ended in anything but a hit.
    not_hit: int = 0
    digest: bytes = field(init=False)

    def __post_init__(self) -> None:
        self.digest = blake2b(self.sql.encode(errors="surrogatepass"), digest_size=20).digest()


class Statement(str):
    """A digest of some SQL and its parameters, which carries what it takes to run them."""

    __slots__ = ("params", "shape", "size", "tenant")
    shape: Shape
    params: Sequence[Any]
    #: Whose rows it reads, if they can only be one tenant's.
    tenant: object
    size: int

    def __sizeof__(self) -> int:
        return super().__sizeof__() + self.size


class Unkeyable(Exception):
    """The parameters can't be part of a key. Its message says why."""


def spell(params: Sequence[Any]) -> str:
    """The same text for two lists of parameters only if a driver sends the same for both."""
    if len(params) > MAX_PARAMETERS:
        raise Unkeyable("too many parameters")
    is_plain = _SPELLED_BY_REPR.issuperset(map(type, params))
    text = ascii(tuple(params) if is_plain else tuple(map(_plain, params)))
    if len(text) > MAX_PARAMETER_BYTES:
        raise Unkeyable("parameters too long")
    return text


def _plain(value: Any) -> Any:
    kind = type(value)
    if kind in _SPELLED_BY_REPR:
        return value
    name = f"{kind.__module__}.{kind.__qualname__}"
    if isinstance(value, datetime | time):
        return name, value.isoformat()
    if kind is list or kind is tuple:
        return name, *map(_plain, value)
    if kind is memoryview or kind is bytearray:
        return name, bytes(value)
    if kind is dict:
        return name, *map(_plain, value.items())
    for base in (int, str, float):  # Choices, safe strings, and psycopg's sized numbers.
        if isinstance(value, base):
            return name, base.__repr__(value)
    if name.startswith("psycopg."):
        if hasattr(value, "dumps"):  # JSON
            return name, (value.dumps or ascii)(value.obj)
        if hasattr(value, "bounds"):  # A range
            return name, value.isempty, value.bounds, _plain(value.lower), _plain(value.upper)
        if kind.__name__ == "Binary":
            return name, bytes(value.obj)
    raise Unkeyable("a parameter of an unknown type")


def statement_of(shape: Shape, params: Sequence[Any], spelling: str, tenant: object) -> Statement:
    statement = Statement(blake2b(shape.digest + spelling.encode(), digest_size=20).hexdigest())
    statement.shape, statement.tenant = shape, tenant
    is_plain = _SPELLED_BY_REPR.issuperset(map(type, params))
    statement.params = params if is_plain else tuple(map(_own_copy, params))
    statement.size = 100 + len(spelling) + 60 * len(params)
    return statement


def _own_copy(value: Any) -> Any:
    """The caller may change a list or a dict, and the statement may run again after that."""
    if type(value) is memoryview:
        return memoryview(bytes(value))
    try:
        return deepcopy(value)
    except TypeError:
        raise Unkeyable("a parameter of an unknown type") from None
