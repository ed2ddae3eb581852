from django_cachecontract.queries import cached_queries

from .contracts import Contracts
from .orm import Orm


class Queries(Contracts):
    """This package with settings only. A request's reads are cached as in a GET."""

    scope = staticmethod(cached_queries)
    tenant = Orm.tenant

    def __init__(self):
        Orm.__init__(self)

    def forget(self):
        Orm.forget(self)

    def tiers(self):
        """A page may ask for the same thing twice, and then its scope's memo answers."""
        counts = super().tiers()
        counts["process"] += counts.pop("memo")
        return counts
