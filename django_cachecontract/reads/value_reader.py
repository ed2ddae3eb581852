"""The reader of a ``CachedValue``, whose loader may read models that routers send elsewhere."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from ..context import bypass
from .computed import RoutedElsewhere
from .reader import MAX_KEYS, Reader


class ValueReader(Reader[Any]):
    """If the cached value came from another database than this caller's, it runs the loader."""

    def get(self, *key: object) -> Any:
        try:
            return super().get(*key)
        except RoutedElsewhere:
            with bypass():
                return super().get(*key)

    async def aget(self, *key: object) -> Any:
        with suppress(RoutedElsewhere):
            return await super().aget(*key)
        with bypass():
            return await super().aget(*key)

    def get_many(self, keys: Iterable[object]) -> dict[Any, Any]:
        keys = _repeatable(keys)
        with suppress(RoutedElsewhere):
            return super().get_many(keys)
        with bypass():
            return super().get_many(keys)

    async def aget_many(self, keys: Iterable[object]) -> dict[Any, Any]:
        keys = [key async for key in keys] if hasattr(keys, "__aiter__") else _repeatable(keys)
        with suppress(RoutedElsewhere):
            return await super().aget_many(keys)
        with bypass():
            return await super().aget_many(keys)


def _repeatable(keys: Iterable[object]) -> Iterable[object]:
    return list(islice(keys, MAX_KEYS + 1)) if isinstance(keys, Iterator) else keys
