"""The ``CACHECONTRACT`` setting, and the reset of everything that is derived from settings."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from datetime import timedelta
from difflib import get_close_matches
from functools import cache
from math import isfinite
from types import NoneType, UnionType
from typing import Any, TypeVar, get_args, get_origin

from django.conf import settings
from django.core.signals import setting_changed
from django.dispatch import receiver

from .exceptions import InvalidContract


@dataclass(frozen=True, kw_only=True)
class Config:
    CACHE: str | None = "default"
    TENANT_MODEL: Any = None
    TENANT_RESOLVER: Any = None
    DEFAULTS: Mapping[str, Any] = field(default_factory=dict)
    QUERIES: Mapping[str, Any] = field(default_factory=dict)
    CACHE_STATUS: bool | None = None
    PROCESS_MEMORY: int = 64 * 2**20
    MAX_CONCURRENT_LOADS: int = 8
    LOAD_WAIT: float = 2.0
    OUTBOX_RETENTION: float = 600.0
    REDIS_TIMEOUT: float = 0.25
    REDIS_CLUSTER: bool = False
    LEDGER_SIZE: int = 200_000
    EDGE: Mapping[str, Any] = field(default_factory=dict)
    TRACING: bool = False


def positive_number(value: object) -> float | None:
    """A count, or a duration in seconds. None when the value is neither."""
    if isinstance(value, timedelta):
        value = value.total_seconds()
    try:
        number = float(str(value))
    except ValueError:
        return None
    return number if number > 0 and isfinite(number) else None


def suggest(name: object, known: list[str]) -> str:
    by_lower = {choice.lower(): choice for choice in known}
    if close := get_close_matches(str(name).lower(), by_lower, n=1):
        return f"Did you mean {by_lower[close[0]]!r}?"
    return f"Choose from: {', '.join(sorted(known)) or '(none)'}."


@cache
def config() -> Config:
    given = getattr(settings, "CACHECONTRACT", {})
    if not isinstance(given, Mapping):
        raise InvalidContract("E020", "CACHECONTRACT isn't a dict.", "Make it one, or remove it.")
    kinds = {option.name: option.type for option in fields(Config)}
    values = {}
    for name, value in given.items():
        if name not in kinds:
            message = f"CACHECONTRACT has an unknown key {name!r}."
            raise InvalidContract("E020", message, suggest(name, list(kinds)))
        values[name] = _clean(name, value, kinds[name])
    return Config(**values)


def _clean(name: str, value: Any, kind: Any) -> Any:
    if kind in (int, float):
        if (number := positive_number(value)) and kind(number):
            return kind(number)
        expected = "a positive number"
    else:
        options = get_args(kind) if isinstance(kind, UnionType) else (get_origin(kind) or kind,)
        if kind is Any or isinstance(value, options):
            return value
        expected = " or ".join("None" if o is NoneType else f"a {o.__name__}" for o in options)
    raise InvalidContract("E021", f"CACHECONTRACT[{name!r}] is {value!r}.", f"Give {expected}.")


Reset = TypeVar("Reset", bound=Callable[[], None])
_resets: list[Callable[[], None]] = [config.cache_clear]
_FOLLOWED = {"CACHECONTRACT", "CACHES", "DATABASES", "DATABASE_ROUTERS", "SECRET_KEY"}


def on_reset(forget: Reset) -> Reset:
    """Run ``forget`` when settings change, and in the child after a fork, which copies locks."""
    _resets.append(forget)
    return forget


def reset() -> None:
    for forget in _resets:
        forget()


@receiver(setting_changed)
def _follow_settings(*, setting: str, **kwargs: object) -> None:
    if setting in _FOLLOWED:
        reset()


if hasattr(os, "register_at_fork"):  # Windows can't fork.
    os.register_at_fork(after_in_child=reset)
