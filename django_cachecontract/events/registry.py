"""The project's subscribers, by name."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from inspect import isasyncgenfunction, isgeneratorfunction
from typing import Any, TypeVar

from django.db.models import Model

from ..conf import config, on_reset, positive_number, suggest
from ..contracts import registry as contracts
from ..contracts.declarations import Duration, ModelReference
from ..contracts.policy import find_model, model_labels
from ..exceptions import InvalidContract
from .event import Event

Handler = TypeVar("Handler", bound=Callable[[list[Event]], object])
#: In lower case only, because MySQL would take two spellings for one row.
_NAME = re.compile(r"[a-z0-9][a-z0-9_.:-]{0,79}")


@dataclass(frozen=True, kw_only=True, eq=False)
class Subscriber:
    name: str
    function: Callable[[list[Event]], Any]
    models: tuple[type[Model], ...]
    owner: str
    outside_writers: bool
    #: Seconds after which a call is taken for dead, and its events are delivered again.
    timeout: float


#: Each subscriber's function, and what makes its terms once the models are loaded.
_declared: dict[str, tuple[object, Callable[[], Subscriber]]] = {}


def subscriber(
    *,
    name: str,
    models: ModelReference | Iterable[ModelReference],
    owner: str | None = None,
    outside_writers: bool | None = None,
    timeout: Duration = 60,
) -> Callable[[Handler], Handler]:
    """Have the function called, at least once, with events for each committed change."""
    name = str(name).strip().lower()
    references = [models] if isinstance(models, str) or not isinstance(models, Iterable) else models
    references = list(references)

    def mistake(check_id: str, what: str, hint: str) -> InvalidContract:
        return InvalidContract(check_id, f"The subscriber {name!r} {what}.", hint)

    def model_for(reference: object) -> type[Model]:
        model = find_model(reference)
        if model is None or model._meta.abstract or model._meta.app_label == "cachecontract":
            hint = suggest(reference, model_labels())
            raise mistake("E010", f"names {reference!r}, which isn't a model of yours", hint)
        return model

    def terms(function: Handler) -> Subscriber:
        defaults = config().DEFAULTS
        if not (team := str(owner or defaults.get("owner") or "").strip()):
            hint = "Set owner to the team that answers for it, here or in DEFAULTS."
            raise mistake("E004", "has no owner", hint)
        if not references:
            raise mistake("E010", "has no models", "List the models that it should hear of.")
        if not (seconds := positive_number(timeout)):
            raise mistake("E005", f"has timeout={timeout!r}", "Give seconds or a timedelta.")
        outside = defaults.get("outside_writers") if outside_writers is None else outside_writers
        if outside not in (None, True, False):
            raise mistake("E005", f"has outside_writers={outside!r}", "Give True or False.")
        return Subscriber(
            name=name,
            function=function,
            models=tuple(dict.fromkeys(map(model_for, references))),
            owner=team,
            outside_writers=bool(outside),
            timeout=seconds,
        )

    def declare(function: Handler) -> Handler:
        if not _NAME.fullmatch(name):
            hint = "Use up to 80 letters, digits, dots, colons, hyphens and underscores."
            raise mistake("E002", "has a name that can't be stored", hint)
        if not callable(function) or isgeneratorfunction(function) or isasyncgenfunction(function):
            hint = "Decorate a function that takes a list of events, and doesn't yield."
            raise mistake("E005", "wouldn't run when it is called", hint)
        if name in _declared and _source_of(_declared[name][0]) != _source_of(function):
            raise mistake("E002", "is declared twice", "Give each subscriber its own name.")
        _declared[name] = function, lambda: terms(function)
        note_change()
        return function

    return declare


def _source_of(function: object) -> object:
    """The same when a module or a ``ready()`` runs again."""
    return getattr(function, "__module__", None), getattr(function, "__qualname__", function)


@cache
def _attempts() -> list[Subscriber | InvalidContract]:
    found: list[Subscriber | InvalidContract] = []
    for _, (_, terms) in sorted(_declared.items()):
        try:
            found.append(terms())
        except InvalidContract as mistake:
            found.append(mistake)
    return found


def subscribers() -> dict[str, Subscriber]:
    """The valid subscribers, by name."""
    return {each.name: each for each in _attempts() if isinstance(each, Subscriber)}


def mistakes() -> Iterator[InvalidContract]:
    return (each for each in _attempts() if isinstance(each, InvalidContract))


def find(name: str) -> Subscriber:
    """Raises ``LookupError``, or the subscriber's own mistake."""
    if (spelled := name.strip().lower()) not in _declared:
        raise LookupError(f"There is no subscriber {name!r}. {suggest(name, list(_declared))}")
    return subscribers().get(spelled) or _declared[spelled][1]()


def chosen(name: str | None) -> list[Subscriber]:
    return [*subscribers().values()] if name is None else [find(name)]


def note_change() -> None:
    _attempts.cache_clear()
    contracts.note_change()  # So that each database asks for the watches again.


on_reset(_attempts.cache_clear)
