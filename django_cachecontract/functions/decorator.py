"""``@cached``."""

from __future__ import annotations

import inspect
from collections import OrderedDict
from collections.abc import Callable, Mapping
from functools import cache, partial, wraps
from typing import TYPE_CHECKING, Any, TypeVar, Unpack, cast

from asgiref.sync import async_to_sync, iscoroutinefunction

from ..contracts import registry
from ..planning.dependency_keys import digest_of
from ..planning.plans import fingerprint
from .names import claim
from .siblings import Run
from .terms import CachedFunction, CallContract, CallTerms, refuse_unknown

if TYPE_CHECKING:
    from .calls import CallReader

Function = TypeVar("Function", bound=Callable[..., Any])


def cached(name: str | None = None, **terms: Unpack[CallTerms]) -> Callable[[Function], Function]:
    """Cache a function's result by its arguments, until something that it read changes."""
    if callable(name):
        raise TypeError("Write @cached() with its brackets, even if DEFAULTS gives every term.")
    refuse_unknown(terms)
    return cast("Callable[[Function], Function]", partial(_decorate, name, terms))


def _decorate(
    name: str | None, terms: CallTerms, function: Callable[..., Any]
) -> Callable[..., Any]:
    label = _claim_label(name, function)
    make = partial(CallContract, CachedFunction(name=function.__name__, **terms), label)
    resolve = registry.add_standalone(label, make)
    signature = inspect.signature(function)
    code = digest_of(fingerprint(inspect.unwrap(function))).hex()
    is_async, names = iscoroutinefunction(function), list(signature.parameters)
    is_positional = all(p.kind <= p.POSITIONAL_OR_KEYWORD for p in signature.parameters.values())

    @cache
    def reader() -> CallReader:
        # The read path imports this app's models, which can't be done while apps are loading.
        from .calls import CallReader

        return CallReader(resolve)

    def bind(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Mapping[str, Any], Run]:
        if is_positional and not kwargs and len(args) == len(names):
            given = dict(zip(names, args, strict=True))  # Binding would take a fifth of a hit.
        else:
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            given = bound.arguments

        def run(arguments: Mapping[str, Any]) -> object:
            # A miss is handled on the thread that holds the connections, where queries are watched.
            target = async_to_sync(function) if is_async else function
            if arguments is given:
                return target(*args, **kwargs)
            copies = inspect.BoundArguments(signature, OrderedDict(arguments))
            return target(*copies.args, **copies.kwargs)

        return given, run

    def call(*args: Any, **kwargs: Any) -> Any:
        return reader().call(code, *bind(args, kwargs))

    async def acall(*args: Any, **kwargs: Any) -> Any:
        return await reader().acall(code, *bind(args, kwargs))

    wrapper: Any = wraps(function)(acall if is_async else call)
    wrapper.cache_reader = reader
    return wrapper  # type: ignore[no-any-return]


def _claim_label(name: str | None, function: Callable[..., Any]) -> str:
    if not inspect.isfunction(function):
        raise TypeError(f"@cached() goes directly above a def, not above {function!r}.")
    place = f"{function.__module__}.{function.__qualname__}"
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError(f"{place} is a generator, which can't be cached. Return a list.")
    if "<" in place:
        raise TypeError(
            f"{place} may use variables that aren't its arguments, so it can't be cached. "
            "Define it at the top of a module or a class."
        )
    return claim(place if name is None else name, place)
