"""``cached_queries()``. It can be imported, and can decorate, before Django has been set up."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import wraps
from inspect import iscoroutinefunction
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])


class cached_queries:
    """Let ORM reads of models with ``CachedQueries`` be cached, as they are in a GET request.

    It is a context manager and a decorator, for sync and async code. It opens a scope if there is
    none.
    """

    def __init__(self) -> None:
        self._open: list[AbstractContextManager[None]] = []

    def __enter__(self) -> None:
        self._open.append(block := _new_block())
        block.__enter__()

    def __exit__(self, *exc_info: object) -> None:
        self._open.pop().__exit__(None, None, None)

    async def __aenter__(self) -> None:
        self.__enter__()

    async def __aexit__(self, *exc_info: object) -> None:
        self.__exit__()

    def __call__(self, function: Function) -> Function:
        @wraps(function)
        def called(*args: Any, **kwargs: Any) -> Any:
            with _new_block():
                return function(*args, **kwargs)

        @wraps(function)
        async def awaited(*args: Any, **kwargs: Any) -> Any:
            with _new_block():
                return await function(*args, **kwargs)

        return cast(Function, awaited if iscoroutinefunction(function) else called)


def _new_block() -> AbstractContextManager[None]:
    from .activation import new_block  # It imports models.

    return new_block()
