"""The ways in which a test may name a contract."""

from django.db.models import Model

from ..contracts import registry
from ..contracts.contract import Contract
from ..counters.counter import Counter
from ..reads.reader import Reader


def contract_of(target: object) -> Contract:
    """Takes ``Product.cached.by_id``, a cached function, a label, or a model for its queries."""
    if isinstance(target, type) and issubclass(target, Model):
        if not (found := registry.query_contracts().get(target)):
            raise TypeError(f"{target._meta.label} has no CachedQueries. Give Model.cached.name.")
        return found[0]
    if isinstance(target, str):
        return registry.find(target, or_counter=True)
    reader = getattr(target, "cache_reader", lambda: target)()
    if not isinstance(reader, Reader | Counter):
        raise TypeError(f"Give Model.cached.name, a cached function or a label, not {target!r}.")
    return reader.contract
