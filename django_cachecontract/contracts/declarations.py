"""The contracts as users write them. A ``Contract`` is one of these, checked and completed."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from enum import Enum
from typing import Any, Final

from django.db.models import Model, Q, QuerySet


class Shared(Enum):
    SHARED = "SHARED"

    def __repr__(self) -> str:
        return "SHARED"


#: As ``tenant``: this data belongs to no tenant, and everyone may see the same entry.
SHARED: Final = Shared.SHARED

Duration = float | timedelta
Vary = str | Callable[..., object]
ModelReference = type[Model] | str


@dataclass(frozen=True, kw_only=True, eq=False)
class Declaration:
    """Terms that every kind of contract takes. None means "as in DEFAULTS"."""

    name: str = ""
    tenant: str | Shared | None = None
    owner: str | None = None
    max_stale: Duration | None = None
    ttl: Duration | None = None
    negative_ttl: Duration | None = None
    version: int | str | None = None
    sensitive: bool | None = None
    approved_by: str | None = None
    max_bytes: int | None = None
    hit_rate_target: float | None = None
    outside_writers: bool | None = None
    stale_if_error: bool | None = None
    stale_while_revalidate: bool | None = None
    check_every: Duration | None = None
    refresh_ahead: bool | None = None
    vary: Vary | Sequence[Vary] | None = None
    depends: ModelReference | Sequence[ModelReference] | Mapping[Any, str | None] = ()


@dataclass(frozen=True, kw_only=True, eq=False)
class ModelDeclaration(Declaration):
    key: str | Sequence[str] = ()
    condition: Q | None = None
    manager: str | None = None


@dataclass(frozen=True, kw_only=True, eq=False)
class CachedRow(ModelDeclaration):
    """One instance, by a key that is unique within its tenant."""

    select_related: str | Sequence[str] = ()
    defer: str | Sequence[str] = ()
    write_through: bool = False
    existence_filter: bool = False


@dataclass(frozen=True, kw_only=True, eq=False)
class CachedList(ModelDeclaration):
    """The instances that share a key, in order."""

    select_related: str | Sequence[str] = ()
    defer: str | Sequence[str] = ()
    order_by: Any = ()
    limit: int | None = None


@dataclass(frozen=True, kw_only=True, eq=False)
class CachedValue(ModelDeclaration):
    """Whatever ``loader`` computes from the rows that share a key."""

    loader: Callable[[QuerySet[Any]], object] | None = None


@dataclass(frozen=True, kw_only=True, eq=False)
class CachedQueries(Declaration):
    """The model's ordinary ORM queries. Left out, ``tenant`` is found from its foreign keys."""

    name: str = "queries"
