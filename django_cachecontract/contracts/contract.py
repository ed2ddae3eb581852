"""A declaration with its defaults applied and its terms validated."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from typing import Any

from django.db import DEFAULT_DB_ALIAS, router
from django.db.models import Model

from ..conf import config, positive_number, suggest
from ..exceptions import InvalidContract
from .declarations import SHARED, Declaration, Vary
from .keys import AnyField
from .policy import find_model, model_labels
from .sensitivity import access_data

DEFAULT_TTL = 300.0
DEFAULT_NEGATIVE_TTL = 30.0
DEFAULT_MAX_BYTES = 2**20
DEFAULTABLE = [f.name for f in fields(Declaration) if f.name not in {"name", "depends"}]


def as_tuple(value: Any) -> tuple[Any, ...]:
    if value is None:
        return ()
    return tuple(value) if isinstance(value, list | tuple) else (value,)


class Contract:
    """The terms of any kind of contract. Raises ``InvalidContract`` at the first mistake."""

    #: None for a contract that caches something other than a model's rows.
    model: type[Model] | None = None
    #: Whether the application's own code makes the value.
    is_computed = True
    #: Whether it keeps values in the cache. A counter, for one, doesn't.
    has_entries = True
    #: A lone key of exactly this type is its own id, and needs no ``identify()``.
    plain_key_type: type | None = None
    #: The terms that this kind of contract doesn't take from ``DEFAULTS``.
    ignored_defaults: frozenset[str] = frozenset()

    def __init__(self, declaration: Declaration, label: str) -> None:
        self.declaration = declaration
        self.label = label
        self.name = declaration.name
        self.tenant = self._decision("tenant", "the field that leads to the tenant, or SHARED")
        self.scoped = self.tenant is not SHARED
        self.owner = str(self._decision("owner", "the team that answers for this cache"))
        self._decision("max_stale", "the seconds for which a replaced value may be served")
        self.max_stale = self._number("max_stale", 0)
        self.ttl = self._number("ttl", DEFAULT_TTL)
        self.negative_ttl = min(self.ttl, self._number("negative_ttl", DEFAULT_NEGATIVE_TTL))
        self.max_bytes = int(self._number("max_bytes", DEFAULT_MAX_BYTES))
        self.hit_rate_target = self._number("hit_rate_target", 0) or None
        if self.hit_rate_target and self.hit_rate_target > 1:
            raise self.mistake("E005", "has a hit_rate_target above 1", "Write 90% as 0.9.")
        self.version = str(self._term("version") or 1)
        self.approved_by: str | None = str(self._term("approved_by") or "").strip() or None
        self.outside_writers = self._flag("outside_writers")
        self.refresh_ahead = self._flag("refresh_ahead")
        self.stale_if_error = self._flag("stale_if_error")
        self.stale_while_revalidate = self._flag("stale_while_revalidate")
        #: For how long the process's last freshness check is trusted. 0 checks in every scope.
        self.check_every = self._check_every()
        self.vary: tuple[Vary, ...] = tuple(map(self._vary, as_tuple(self._term("vary"))))
        #: Other models to watch, each with the fields that lead to its tenant, if those are named.
        self.depends: dict[type[Model], tuple[AnyField, ...]] = self._depends()
        #: The model whose database the last computation turned out to read.
        self.last_routed_by: type[Model] | None = None
        #: Whether the result can change with no write, so that only expiry bounds it.
        self.changes_with_time = False
        #: Whether an entry in Redis may say which tenant and key it is for.
        self.may_store_keys = False
        self.sensitive = False
        if self._flag("sensitive"):
            self.treat_as_sensitive("is sensitive")

    def __repr__(self) -> str:
        return f"<{type(self.declaration).__name__} {self.label}>"

    @property
    def routed_by(self) -> type[Model] | None:
        """The model that routers are asked about."""
        return self.model or self.last_routed_by or next(iter(self.depends), None)

    @property
    def alias(self) -> str:
        """The database to read. The primary, since a replica may be behind the invalidations."""
        model = self.routed_by
        return router.db_for_write(model) if model and router.routers else DEFAULT_DB_ALIAS

    @property
    def may_be_sensitive(self) -> bool:
        """Whether its terms allow for data that decides access."""
        is_relaxed = self.stale_if_error or self.stale_while_revalidate or self.check_every
        return bool(self.approved_by) and not is_relaxed

    def identify_all(self, keys: Sequence[Any]) -> list[tuple[tuple[Any, ...], tuple[Any, ...]]]:
        """``identify()`` for each distinct key."""
        if {*map(type, keys)} == {self.plain_key_type}:
            distinct = list(zip(dict.fromkeys(keys)))
            return list(zip(distinct, distinct, strict=True))
        return list({both[1]: both for both in map(self.identify, zip(keys))}.values())

    def identify(self, key: tuple[Any, ...]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """The key in its one spelling, and its id: the same in plain numbers and text."""
        raise NotImplementedError

    def mistake(self, check_id: str, what: str, hint: str) -> InvalidContract:
        return InvalidContract(check_id, f"{self.label} {what}.", hint)

    def treat_as_sensitive(self, why: str) -> None:
        if not self.approved_by:
            hint = "If data that decides access or money must be cached, set approved_by."
            raise self.mistake("E008", f"{why}, and nobody approved caching it", hint)
        given = self.declaration
        if given.stale_if_error or given.stale_while_revalidate or given.check_every:
            hint = "Remove stale_if_error, stale_while_revalidate and check_every."
            raise self.mistake("E009", f"{why}, so it can't serve stale values", hint)
        self.sensitive = True
        self.stale_if_error = self.stale_while_revalidate = False
        self.check_every = 0

    def models_held(self) -> Iterator[type[Model]]:
        """The models whose rows an entry holds."""
        return iter(())

    def guard_access_data(self) -> None:
        for model in [*list(self.models_held()), *self.depends]:
            if found := access_data(model):
                return self.treat_as_sensitive(f"holds {found}")

    def _term(self, name: str) -> Any:
        value = getattr(self.declaration, name)
        if value is None and name not in self.ignored_defaults:
            return config().DEFAULTS.get(name)
        return value

    def _decision(self, name: str, meaning: str) -> Any:
        value = self._term(name)
        if value is None or not str(value).strip():
            hint = f"Set {name} to {meaning}, here or in CACHECONTRACT['DEFAULTS']."
            raise self.mistake("E004", f"has no {name}", hint)
        return value

    def _number(self, name: str, default: float) -> float:
        value = self._term(name)
        if value is None:
            return default
        if name in ("negative_ttl", "check_every") and not value:
            return 0
        if number := positive_number(value):
            return number
        hint = "Give a positive number. Durations are seconds or a timedelta."
        raise self.mistake("E005", f"has {name}={value!r}", hint)

    def _check_every(self) -> float:
        seconds = self._number("check_every", 0)
        if seconds > self.max_stale and self.declaration.check_every is not None:
            hint = "Lower check_every, or raise max_stale."
            raise self.mistake("E005", "has a check_every above its max_stale", hint)
        return min(seconds, self.max_stale)

    def _flag(self, name: str) -> bool:
        value = self._term(name)
        if value not in (None, True, False):
            raise self.mistake("E005", f"has {name}={value!r}", "Give True or False.")
        return bool(value)

    def _vary(self, by: Any) -> Vary:
        if callable(by):
            return by  # type: ignore[no-any-return]
        if str(by).lower() in ("user", "locale"):
            return str(by).lower()
        raise self.mistake("E005", f"varies by {by!r}", "Give 'user', 'locale' or a function.")

    def _depends(self) -> dict[type[Model], tuple[AnyField, ...]]:
        given = self.declaration.depends
        named = given if isinstance(given, Mapping) else dict.fromkeys(as_tuple(given))
        found = {self._find_model(reference): path for reference, path in named.items()}
        return {model: self._path(model, path) for model, path in found.items()}

    def _path(self, model: type[Model], path: str | None) -> tuple[AnyField, ...]:
        steps: list[AnyField] = []
        for name in str(path).split("__") if path is not None else ():
            reached = steps[-1].related_model if steps else model
            columns = reached._meta.concrete_fields if reached and self.scoped else ()
            step = next((field for field in columns if name in (field.name, field.attname)), None)
            if step is None:
                raise self.wrongly_narrowed(model)
            steps.append(step)
        return tuple(steps)

    def wrongly_narrowed(self, model: type[Model]) -> InvalidContract:
        hint = "Name the foreign keys that lead to the tenant, on a tenant-scoped contract."
        return self.mistake("E010", f"can't narrow {model._meta.label} in depends", hint)

    def _find_model(self, reference: Any) -> type[Model]:
        in_own_app = f"{self.label.partition('.')[0]}.{reference}"
        if model := find_model(reference) or find_model(in_own_app):
            return model
        what = f"depends on {reference!r}, which isn't a model"
        raise self.mistake("E010", what, suggest(reference, model_labels()))
