"""Runs a call through the same read path as a model's contract."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from functools import partial
from typing import Any

from ..context import bypassing
from ..exceptions import InvalidKey
from ..planning.plans import Key, Plan
from ..reads.computed import ComputedSource
from ..reads.reader import Reader
from ..reads.source import LoadContext, Source
from .arguments import Digest, digest
from .siblings import NeedsSiblings, Run, run_without, siblings_in

#: The call that is being answered. It travels beside its key, so that no entry keeps it alive.
_call: ContextVar[tuple[Digest, Callable[[], object]] | None] = ContextVar(
    "cachecontract_call", default=None
)


class CallSource(ComputedSource):
    def compute(self, request: LoadContext, key: Key) -> object:
        call = _call.get()
        if call is None or (call[0],) != key:
            raise InvalidKey(f"{self.plan.contract.label} can be loaded only by calling it.")
        return call[1]()


class CallReader(Reader[Any]):
    def new_source(self, plan: Plan, alias: str) -> Source:
        return CallSource(plan, alias)

    def call(self, setting: object, arguments: Mapping[str, Any], run: Run) -> Any:
        """``setting`` is what decides the result besides the arguments, such as the code."""
        for key, compute in self._attempts(setting, arguments, run):
            token = _call.set((key, compute))
            try:
                if (result := self.get(key)) is not NeedsSiblings:
                    return result
            finally:
                _call.reset(token)

    async def acall(self, setting: object, arguments: Mapping[str, Any], run: Run) -> Any:
        for key, compute in self._attempts(setting, arguments, run):
            token = _call.set((key, compute))
            try:
                if (result := await self.aget(key)) is not NeedsSiblings:
                    return result
            finally:
                _call.reset(token)

    def _attempts(
        self, setting: object, arguments: Mapping[str, Any], run: Run
    ) -> Iterator[tuple[Digest, Callable[[], object]]]:
        key = partial(digest, self.contract.label, setting, arguments)
        if not bypassing.get() and (siblings := siblings_in(arguments)):
            yield key(siblings), partial(run_without, siblings, run, arguments)
        yield key(), partial(run, arguments)
