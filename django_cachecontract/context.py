"""What surrounds a read: its scope, its tenant, and whether caching is bypassed."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar, Token
from functools import wraps
from inspect import iscoroutinefunction
from itertools import count
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, cast

from django.template.response import SimpleTemplateResponse

from .contracts import registry

if TYPE_CHECKING:
    from django.http import HttpRequest

    from .contracts.contract import Contract

#: Orders events within the process, such as a scope's start and a freshness check.
next_sequence = count(1).__next__

MAX_REMEMBERED_WRITES = 50_000
Function = TypeVar("Function", bound=Callable[..., Any])


class LazyTenant:
    """A tenant that is worked out when a read first needs it."""

    __slots__ = ("_find", "_id", "_request", "_user")

    def __init__(self, find: Callable[[], object], request: HttpRequest | None = None) -> None:
        self._find = find
        self._request = vars(request) if request else {}
        self._id: object = None
        self._user: object = None

    @property
    def id(self) -> object:
        """None until resolved, and again once a login or an API's authentication sets the user."""
        return self._id if self._request.get("user") is self._user else None

    def resolve(self) -> object:
        # "No tenant" isn't remembered: authentication may happen later in the request.
        if self._id is None or self._request.get("user") is not self._user:
            # While the resolver runs there is no tenant, so it can read SHARED contracts only.
            with tenant(None):
                self._id = registry.tenant_id(self._find())
            self._user = self._request.get("user")
        return self._id


class Observer(Protocol):
    def contract_used(self, contract: Contract, tenant_id: object, per_schema: bool) -> None:
        """Called before a scope first reads a contract for a tenant. Raising stops the read."""


class Scope:
    """One unit of work: one freshness check, one memo."""

    __slots__ = (
        "has_locked",
        "memo_room",
        "observer",
        "parent",
        "request",
        "scoped_caches",
        "sequence",
        "user",
        "written",
    )  # fmt: skip

    def __init__(
        self,
        parent: Scope | None = None,
        request: HttpRequest | None = None,
        observer: Observer | None = None,
        user: object = None,
    ) -> None:
        self.sequence = next_sequence()
        self.parent = parent
        self.request: HttpRequest | None = request or (parent.request if parent else None)
        self.observer: Observer | None = observer or (parent.observer if parent else None)
        self.user: object = parent.user if parent and user is None else user
        #: The read path's state for each contract and tenant, with the memo.
        self.scoped_caches: dict[object, Any] = {}
        self.memo_room = 16 * 2**20
        #: Dependency keys that this scope's own commits invalidated. None if there are too many.
        self.written: set[bytes] | None = set()
        #: Whether it has taken a database lock, and so relies on reading the present.
        self.has_locked = False

    def forget_reads(self) -> None:
        """Free the memos now, rather than when the garbage collector finds the scope."""
        self.scoped_caches.clear()

    def note_written(self, keys: Collection[bytes]) -> None:
        if self.written is not None:
            self.written.update(keys)
            if len(self.written) > MAX_REMEMBERED_WRITES:
                self.written = None
        if self.parent:
            self.parent.note_written(keys)

    def wrote_any(self, keys: Collection[bytes]) -> bool:
        if self.written is None or not self.written.isdisjoint(keys):
            return True
        return self.parent is not None and self.parent.wrote_any(keys)


current_scope: ContextVar[Scope | None] = ContextVar("cachecontract_scope", default=None)
current_tenant: ContextVar[object] = ContextVar("cachecontract_tenant", default=None)
bypassing: ContextVar[bool] = ContextVar("cachecontract_bypass", default=False)
#: The request or ``cached_queries()`` block whose ORM reads may be cached.
query_block: ContextVar[Any] = ContextVar("cachecontract_queries", default=None)


class _Setting:
    """Sets a context variable for a ``with`` block, or for each call of a function."""

    __slots__ = ("_argument", "_tokens")
    variable: ContextVar[Any]

    def __init__(self, argument: object) -> None:
        self._argument = argument
        self._tokens: list[Token[Any]] = []

    def value(self) -> object:
        return self._argument

    def __enter__(self) -> None:
        self._tokens.append(self.variable.set(self.value()))

    def __exit__(self, *exc_info: object) -> None:
        self.variable.reset(self._tokens.pop())

    @contextmanager
    def _for_one_call(self) -> Iterator[None]:
        token = self.variable.set(self.value())
        try:
            yield
        finally:
            self.variable.reset(token)

    def __call__(self, function: Function) -> Function:
        async def awaited(*args: Any, **kwargs: Any) -> Any:
            with self._for_one_call():
                return self._finish(await function(*args, **kwargs))

        def called(*args: Any, **kwargs: Any) -> Any:
            with self._for_one_call():
                return self._finish(function(*args, **kwargs))

        return cast(Function, wraps(function)(awaited if iscoroutinefunction(function) else called))

    def _finish(self, result: Any) -> Any:
        return result


class tenant(_Setting):
    """Read as this tenant, given as an instance or its primary key. None means no tenant."""

    __slots__ = ()
    variable = current_tenant

    def __init__(self, id: object) -> None:
        self._argument, self._tokens = id, []

    def value(self) -> object:
        return registry.tenant_id(self._argument)


class scope(_Setting):
    """One unit of work. ``user`` serves ``vary="user"`` where there is no request."""

    __slots__ = ()
    variable = current_scope

    def __init__(self, *, user: object = None) -> None:
        self._argument, self._tokens = user, []

    def value(self) -> Scope:
        return Scope(current_scope.get(), user=self._argument)


class bypass(_Setting):
    """Send cached reads to the database, and get ordinary instances."""

    __slots__ = ()
    variable = bypassing

    def __init__(self) -> None:
        super().__init__(True)

    def _finish(self, result: Any) -> Any:
        """A view's ``TemplateResponse`` runs its querysets later, when it is rendered."""
        if isinstance(result, SimpleTemplateResponse) and not result.is_rendered:
            render = result.render

            def render_bypassing() -> Any:
                vars(result).pop("render", None)  # Rendering may pickle the response.
                with self._for_one_call():
                    return render()

            vars(result)["render"] = render_bypassing
        return result


@contextmanager
def detached(tenant_id: object) -> Iterator[None]:
    """A scope for our own reads, which are no part of the request or task that they happen in."""
    outer_scope, outer_bypass = current_scope.set(Scope()), bypassing.set(False)
    outer_block = query_block.set(None)
    try:
        with tenant(tenant_id):
            yield
    finally:
        query_block.reset(outer_block)
        bypassing.reset(outer_bypass)
        current_scope.reset(outer_scope)


def active_tenant() -> object:
    """The current tenant's id, or None. May call the tenant resolver."""
    found = current_tenant.get()
    return found.resolve() if isinstance(found, LazyTenant) else found
