"""Runs a call through the same read path as a model's contract."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from ..declarations.plans import Key, Plan
from ..exceptions import InvalidKey
from ..reads.computed import ComputedSource
from ..reads.reader import Reader
from ..reads.sources import Request, Source
from .arguments import Digest

#: The call that is being answered. It travels beside its key, so that no entry keeps it alive.
_call: ContextVar[tuple[Digest, Callable[[], object]] | None] = ContextVar(
    "cachecontract_call", default=None
)


@contextmanager
def calling(key: Digest, run: Callable[[], object]) -> Iterator[None]:
    token = _call.set((key, run))
    try:
        yield
    finally:
        _call.reset(token)


class CallSource(ComputedSource):
    def compute(self, request: Request, key: Key) -> object:
        call = _call.get()
        if call is None or (call[0],) != key:
            raise InvalidKey(f"{self.plan.contract.label} can be loaded only by calling it.")
        return call[1]()


class CallReader(Reader[Any]):
    def new_source(self, plan: Plan, alias: str) -> Source:
        return CallSource(plan, alias)

    def call(self, key: Digest, run: Callable[[], object]) -> Any:
        with calling(key, run):
            return self.get(key)

    async def acall(self, key: Digest, run: Callable[[], object]) -> Any:
        with calling(key, run):
            return await self.aget(key)
