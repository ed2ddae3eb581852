"""What one request has read, gathered as it reads."""

from __future__ import annotations

from django.http import HttpRequest, HttpResponseBase

from .. import clock
from ..context import Observer, Scope, current_scope
from ..contracts.contract import Contract
from ..contracts.queries_contract import QueriesContract
from ..reads.summary import ContractReads, summarise

#: Who may keep a response: any cache, the user's own, or none.
ANYONE, PRIVATE, NO_STORE = range(3)
#: Scopes are kept until the response leaves, with their memos, so not too many.
MAX_SCOPES = 32
_ATTRIBUTE = "_cachecontract_usage"


class HeadersAlreadySent(RuntimeError):
    """A streamed body read data that its headers would let a cache keep."""


class Usage:
    """The observer of a request's scope, and of the scopes inside it."""

    #: How closely the most private data that was read must be kept.
    privacy = ANYONE
    #: What the headers of a streamed body say, once they are settled.
    promised: int | None = None
    #: Whether every middleware is done, so that a read can no longer change the headers.
    has_left = False
    lost_scopes = False
    #: A counter has no entry, so no tag and no purge.
    read_counter = False
    #: Set by ``edge_cache``: the headers that name the tenant, and what the view returned.
    tenant_headers: tuple[str, ...] | None = None
    offered: HttpResponseBase | None = None
    #: Why that response isn't public after all.
    objection: str | None = None
    #: What this package has put into headers that it shares with others.
    tags = cache_status = server_timing = ""

    def __init__(self, request: HttpRequest, outer: Observer | None) -> None:
        self.began = clock.now()
        self.scopes: list[Scope] = []
        self._outer = outer
        setattr(request, _ATTRIBUTE, self)

    @staticmethod
    def of(request: HttpRequest | None) -> Usage | None:
        return getattr(request, _ATTRIBUTE, None)

    def contract_used(self, contract: Contract, tenant_id: object, per_schema: bool) -> None:
        """``per_schema`` data is a tenant's by where it is kept: its schema, or its database."""
        if isinstance(contract, QueriesContract):
            privacy = ANYONE  # The page is what the ORM would have given.
        elif contract.sensitive:
            privacy = NO_STORE
        else:
            privacy = PRIVATE if contract.scoped or per_schema or is_personal(contract) else ANYONE
        if self.has_left and self.promised is not None and privacy > self.promised:
            needed = "no-store" if contract.sensitive else "private"
            raise HeadersAlreadySent(
                f"{contract.label} was read in a streamed body whose headers have gone without "
                f"Cache-Control: {needed}. Decorate the view with never_cache."
            )
        if self._outer:
            self._outer.contract_used(contract, tenant_id, per_schema)
        if privacy > self.privacy:
            self.privacy = privacy
        if not contract.has_entries:
            self.read_counter = True
        scope = current_scope.get()
        if scope and scope not in self.scopes and not self.has_left:
            if len(self.scopes) < MAX_SCOPES:
                self.scopes.append(scope)
            else:
                self.lost_scopes = True

    def is_offered(self, response: HttpResponseBase) -> bool:
        """Whether this is the page that ``edge_cache`` offered, or a 304 in its place."""
        if self.offered is None or response.status_code != 304:
            return response is self.offered
        return response.get("ETag") == self.offered.get("ETag")

    def reads(self) -> list[ContractReads]:
        return [read for scope in self.scopes for read in summarise(scope)]

    def release(self) -> None:
        """Free the memos now, rather than when the garbage collector finds their cycles."""
        if self._outer is None:  # A request around this one still has to judge these reads.
            for scope in self.scopes:
                scope.forget_reads()
        self.scopes, self.offered = [], None


def is_personal(contract: Contract) -> bool:
    """A function may tell people apart by anything, so it counts as the user does."""
    return bool(contract.vary) and any(by != "locale" for by in contract.vary)
