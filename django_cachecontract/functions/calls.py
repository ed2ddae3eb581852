"""Runs a call through the same read path as a model's contract."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from asgiref.sync import sync_to_async
from django.core.exceptions import SynchronousOnlyOperation

from ..context import bypassing
from ..exceptions import InvalidKey
from ..planning.plans import Key, Plan
from ..reads.computed import ComputedSource, RoutedElsewhere
from ..reads.events import note_bypass
from ..reads.outcomes import Reason
from ..reads.reader import Reader
from ..reads.refusals import report_refusal
from ..reads.source import LoadContext, Source, computing
from .arguments import UnkeyableInstance, digest
from .siblings import NeedsSiblings, Run, run_without, siblings_in

Attempt = tuple[Key, Callable[[], object]]


class CallSource(ComputedSource):
    def compute(self, context: LoadContext, key: Key) -> object:
        if context.given is None:
            raise InvalidKey(f"{self.plan.contract.label} can be loaded only by calling it.")
        return context.given()


class CallReader(Reader[Any]):
    def new_source(self, plan: Plan, alias: str) -> Source:
        return CallSource(plan, alias)

    def call(self, setting: object, arguments: Mapping[str, Any], run: Run) -> Any:
        """``setting`` is what decides the result besides the arguments, such as the code."""
        for skips_siblings in (True, False):
            try:
                key, compute = self._attempt(setting, arguments, run, skips_siblings)
            except (InvalidKey, UnkeyableInstance) as error:
                return self._run_unkeyed(error, partial(run, arguments))
            try:
                result = self.read(key, compute)
            except RoutedElsewhere as elsewhere:
                result = self._read_rerouted(elsewhere, key, compute)
            if result is not NeedsSiblings:
                break
        return result

    async def acall(self, setting: object, arguments: Mapping[str, Any], run: Run) -> Any:
        for skips_siblings in (True, False):
            try:
                attempt = self._attempt(setting, arguments, run, skips_siblings)
            except (InvalidKey, UnkeyableInstance, SynchronousOnlyOperation):
                break
            try:
                if (result := await self.aread(*attempt)) is not NeedsSiblings:
                    return result
            except RoutedElsewhere:
                break
        return await sync_to_async(self.call)(setting, arguments, run)

    def _attempt(
        self, setting: object, arguments: Mapping[str, Any], run: Run, skips_siblings: bool
    ) -> Attempt:
        """The key of a call, and what computes its result."""
        if bypassing.get():
            return ((),), partial(run, arguments)
        label = (self._contract or self.contract).label
        if skips_siblings and (siblings := siblings_in(arguments)):
            key = digest(label, setting, arguments, siblings)
            return (key,), partial(run_without, siblings, run, arguments)
        return (digest(label, setting, arguments),), partial(run, arguments)

    def _read_rerouted(self, elsewhere: RoutedElsewhere, key: Key, compute: Any) -> Any:
        """Look in the database that the routers now choose for what the function reads."""
        self.contract.last_routed_by = elsewhere.model
        try:
            return self.read(key, compute)
        except RoutedElsewhere:
            return self._run_uncached(Reason.OTHER_DATABASE, compute)

    def _run_unkeyed(self, error: Exception, compute: Callable[[], object]) -> Any:
        cache, state = self.open()
        if isinstance(error, InvalidKey) and not cache.is_switched_off:
            cache.bound.database.refresh(state, 0)  # It may have been switched off just now.
        cache.bind(self.binder.bind(state, recheck=True))
        if cache.is_switched_off:
            return self._run_uncached(cache.bypass or Reason.DISABLED, compute)
        if isinstance(error, InvalidKey):
            raise error
        report_refusal(self.contract, (), [str(error)])
        return self._run_uncached(Reason.UNKEYABLE, compute)

    def _run_uncached(self, reason: Reason, compute: Callable[[], object]) -> Any:
        note_bypass(self.contract, reason)
        if outer := computing.get():
            outer.refuse(reason)
        return compute()
