"""A form for each thing that an operator can do. ``operations.controls`` does it."""

from __future__ import annotations

from typing import Any

from django import db, forms

from ..backends.redis.client import redis_client
from ..contracts.contract import Contract
from ..monitoring import wording
from ..operations import controls, subjects, switches
from ..operations.subjects import Subject


def _text(label: str, help_text: str) -> forms.CharField:
    return forms.CharField(label=label, help_text=help_text, required=False, max_length=1000)


class ControlForm(forms.Form):
    title: str
    #: What will happen, for the confirmation page.
    effect: str
    #: Whether it can be aimed at one contract.
    for_contracts = True

    def __init__(self, data: Any, contract: Contract | None) -> None:
        super().__init__(data, label_suffix="")
        self.contract = contract if self.for_contracts else None
        self.target = self.contract.label if self.contract else "every contract"
        #: The tenant and the row that were named, as the database has them.
        self.subjects: list[Subject] = []

    def clean(self) -> None:
        try:
            if not self.errors:
                self.subjects = self.check()
        except (LookupError, ValueError) as error:
            raise forms.ValidationError(str(error)) from error
        except db.Error as error:
            self.subjects = [Subject(f"What you named can't be looked up: {error}", False)]

    def check(self) -> list[Subject]:
        """Raise what ``apply()`` would for this input, so that nobody confirms a mistake."""
        return []

    def apply(self) -> list[str]:
        """Returns what is the case afterwards, read back from the system."""
        raise NotImplementedError

    def record(self) -> str:
        """What is done, for the history. It holds no key."""
        return f"{self.title} {self.target}"

    def question(self) -> str:
        return f"{self.record()}?"


class _Switching(ControlForm):
    mode: str

    def apply(self) -> list[str]:
        controls.set_switch(self.contract, self.mode, self.cleaned_data.get("percent", 100))
        first, *rest = switches.explain(self.contract, controls.switches())
        # The admin capitalises a message, which would change a contract's name.
        return [f"Now {first}" if self.contract else first, *rest]


class DisableForm(_Switching):
    title, mode = "Disable", "off"
    effect = (
        "Reads go to the database, in every process, within max_stale. "
        "Make sure that the database can take them."
    )


class EnableForm(_Switching):
    title, mode = "Enable", "on"
    effect = (
        "This ends a canary and shadow mode too, and drops what shadow mode had cached. The switch "
        "for every contract and a contract's own switch are separate: it serves from the cache "
        "only while both are on."
    )


class CanaryForm(_Switching):
    title, mode, verb = "Canary", "on", "Serve"
    effect = (
        "That share of tenants, always the same ones, uses the cache. The others don't. "
        "A SHARED contract is either wholly in or wholly out."
    )
    percent = forms.IntegerField(label="Percent of tenants", min_value=0, max_value=100, initial=10)

    def check(self) -> list[Subject]:
        if self.contract is None or self.cleaned_data["percent"] == 100:
            return []
        return [Subject(switches.who_is_in(self.contract, self.cleaned_data["percent"]), True)]

    def apply(self) -> list[str]:
        self.subjects = []  # The result names the tenants, for both switches together.
        result = super().apply()
        if self.contract is None and self.cleaned_data["percent"] < 100:
            result.append("Each contract's page names the tenants that are in.")
        return result

    def record(self) -> str:
        return f"{self.verb} {self.target} for {self.cleaned_data['percent']}% of tenants"


class ShadowForm(CanaryForm):
    title, mode, verb = "Shadow", "shadow", "Shadow"
    effect = "Every read goes to the database, while would-be hits and mismatches are counted."
    percent = forms.IntegerField(
        label="Percent of tenants", min_value=0, max_value=100, initial=100
    )


class PurgeForm(ControlForm):
    title = "Purge"
    effect = "Those entries are loaded again at their next read. A CDN drops its pages too."

    def __init__(self, data: Any, contract: Contract | None) -> None:
        super().__init__(data, contract)
        if contract is None or contract.scoped:
            self.fields["tenant"] = _text("Tenant id", "Leave empty for all tenants.")
        self._key_parts = []
        for number, part in enumerate(getattr(contract, "key_fields", ())):
            self._key_parts.append(name := f"key{number}")
            self.fields[name] = _text(f"Key: {part.field.name}", "Leave empty for all keys.")

    def _key(self) -> list[str]:
        return [value for name in self._key_parts if (value := self.cleaned_data.get(name))]

    def _arguments(self) -> tuple[Contract | None, str | None, list[str] | None]:
        return self.contract, self.cleaned_data.get("tenant") or None, self._key() or None

    def check(self) -> list[Subject]:
        if 0 < len(self._key()) < len(self._key_parts):
            raise ValueError("Give every part of the key, or none.")
        controls.keys_to_purge(*self._arguments())
        return subjects.of_purge(*self._arguments())

    def apply(self) -> list[str]:
        controls.purge(*self._arguments())
        return [f"Purged {self._what()}."]

    def record(self) -> str:
        return f"Purge {self._what()}"

    def question(self) -> str:
        key = ", ".join(self._key()) if self.is_bound else ""
        return f"Purge {self._what(f'the key {key} of ')}?"

    def _what(self, key: str = "one key of ") -> str:
        tenant = self.is_bound and self.cleaned_data.get("tenant")
        key = key if self.is_bound and self._key() else ""
        return f"{key}{self.target}" + (f" for tenant {tenant}" if tenant else "")


class EraseForm(ControlForm):
    title = "Erase"
    effect = (
        "Its cached bytes leave Redis, the outbox, the statistics and each process's memory. "
        "The rows in the database stay: delete those first, or the next read caches them again."
    )
    for_contracts = False
    tenant = _text("Tenant id", "To erase a whole tenant.")
    model = _text("Model", "To erase one row, as in shop.Order.")
    pk = _text("Primary key", "Of that row.")

    def _arguments(self) -> dict[str, Any]:
        return {name: value or None for name, value in self.cleaned_data.items()}

    def check(self) -> list[Subject]:
        return subjects.of_erasure(**self._arguments())

    def apply(self) -> list[str]:
        deleted = controls.erase(**self._arguments())
        in_redis = f": {wording.count(deleted, 'key')} left Redis" if redis_client() else ""
        return [f"Erased {self._what()}{in_redis}."]

    def record(self) -> str:
        return f"Erase {self._what()}"

    def question(self) -> str:
        given = self.cleaned_data
        return f"Erase {given['model']} {given['pk']}?" if given["pk"] else super().question()

    def _what(self) -> str:
        given = self.cleaned_data
        return f"tenant {given['tenant']}" if given["tenant"] else f"a row of {given['model']}"


CONTROLS: dict[str, type[ControlForm]] = {
    control.title.lower(): control
    for control in (EnableForm, DisableForm, CanaryForm, ShadowForm, PurgeForm, EraseForm)
}
