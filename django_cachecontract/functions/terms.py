"""The terms of a contract on a function or a template fragment."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

from django.apps import apps

from ..conf import suggest
from ..contracts import registry
from ..contracts.contract import Contract
from ..contracts.declarations import Declaration, Duration, ModelReference, Shared, Vary
from ..exceptions import InvalidKey


class CallTerms(TypedDict, total=False):
    """Those of ``Declaration`` that make sense for a result that can't be loaded by its key."""

    tenant: str | Shared
    owner: str
    max_stale: Duration
    depends: ModelReference | Sequence[ModelReference] | Mapping[Any, str | None]
    vary: Vary | Sequence[Vary]
    ttl: Duration
    version: int | str
    sensitive: bool
    approved_by: str
    max_bytes: int
    hit_rate_target: float
    outside_writers: bool
    stale_if_error: bool
    stale_while_revalidate: bool
    check_every: Duration


def refuse_unknown(terms: Mapping[str, object]) -> None:
    known = list(CallTerms.__annotations__)
    for name in terms:
        if name not in known:
            raise TypeError(f"There is no term {name!r}. {suggest(name, known)}")


@dataclass(frozen=True, kw_only=True, eq=False)
class CachedFunction(Declaration):
    refresh_ahead: bool | None = False


@dataclass(frozen=True, kw_only=True, eq=False)
class CachedFragment(Declaration):
    refresh_ahead: bool | None = False


class CallContract(Contract):
    def __init__(self, declaration: Declaration, label: str) -> None:
        super().__init__(declaration, label)
        if _names_a_models_contract(label):
            raise self.mistake("E002", "is also the name of a model's contract", "Rename one.")
        self.guard_access_data()

    def identify(self, key: tuple[Any, ...]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        raise InvalidKey(f"{self.label} is keyed by its arguments, so it takes no key.")


def _names_a_models_contract(label: str) -> bool:
    model_label, _, name = label.rpartition(".")
    models = [model for model in apps.get_models() if model._meta.label == model_label]
    return any(name in registry.declared_for(model) for model in models)
