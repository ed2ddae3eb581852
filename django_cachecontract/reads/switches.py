"""What the operators' switches say about one tenant's reads."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from ..contracts.contract import Contract
from ..contracts.shares import is_in_share
from ..models import Switch
from .outcomes import Reason

#: With these reasons a read is the plain ORM's, and involves nothing else of ours.
SWITCHED_OFF = frozenset({Reason.DISABLED, Reason.CANARY})


def reason_to_bypass(
    switches: Mapping[str, tuple[str, int]],
    contracts: Iterable[Contract],
    tenant: object,
    schema: str | None,
) -> Reason | None:
    """DISABLED, CANARY or SHADOW, if the project's switch or any of these contracts' says so."""
    reason = None
    for contract in contracts:
        for label in (Switch.ALL, contract.label):
            mode, percent = switches.get(label, (Switch.Mode.ON, 100))
            if mode == Switch.Mode.SHADOW:
                reason = Reason.SHADOW
            elif mode != Switch.Mode.ON:
                return Reason.DISABLED
            who = tenant if contract.scoped else schema
            if percent < 100 and not is_in_share(contract.label, who, percent):
                return Reason.CANARY
    return reason
