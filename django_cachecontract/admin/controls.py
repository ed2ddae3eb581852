"""A form for each thing that an operator can do. ``operations.controls`` does it."""

from __future__ import annotations

from typing import Any

from django import forms

from ..contracts.contract import Contract
from ..operations import controls
from ..operations.arguments import find_erased


def _text(label: str, help_text: str) -> forms.CharField:
    return forms.CharField(label=label, help_text=help_text, required=False, max_length=1000)


class Control(forms.Form):
    title: str
    #: What will happen, for the confirmation page.
    effect: str
    #: Whether it can be aimed at one contract.
    for_contracts = True

    def __init__(self, data: Any, contract: Contract | None) -> None:
        super().__init__(data, label_suffix="")
        self.contract = contract if self.for_contracts else None
        self.target = self.contract.label if self.contract else "every contract"

    def clean(self) -> None:
        try:
            if not self.errors:
                self.check()
        except (LookupError, ValueError) as error:
            raise forms.ValidationError(str(error)) from error

    def check(self) -> None:
        """Raise what ``apply()`` would for this input, so that nobody confirms a mistake."""

    def apply(self) -> None:
        raise NotImplementedError

    def record(self) -> str:
        """What is done, for the admin's log. It holds no key."""
        return f"{self.title} {self.target}"

    def question(self) -> str:
        return f"{self.record()}?"


class Disable(Control):
    title = "Disable"
    effect = (
        "Reads go to the database, in every process, within max_stale. "
        "Make sure that the database can take them."
    )

    def apply(self) -> None:
        controls.set_switch(self.contract, "off")


class Enable(Control):
    title = "Enable"
    effect = (
        "This ends a canary and shadow mode too. The switch for every contract and a contract's "
        "own switch are separate: it serves from the cache only while both are on."
    )

    def apply(self) -> None:
        controls.set_switch(self.contract, "on")


class Canary(Control):
    title = "Canary"
    effect = (
        "That share of tenants, always the same ones, uses the cache. The others don't. "
        "A SHARED contract is either wholly in or wholly out."
    )
    mode, verb = "on", "Serve"
    percent = forms.IntegerField(label="Percent of tenants", min_value=0, max_value=100, initial=10)

    def apply(self) -> None:
        controls.set_switch(self.contract, self.mode, self.cleaned_data["percent"])

    def record(self) -> str:
        return f"{self.verb} {self.target} for {self.cleaned_data['percent']}% of tenants"


class Shadow(Canary):
    title = "Shadow"
    effect = "Every read goes to the database, while would-be hits and mismatches are counted."
    mode, verb = "shadow", "Shadow"
    percent = forms.IntegerField(
        label="Percent of tenants", min_value=0, max_value=100, initial=100
    )


class Purge(Control):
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

    def check(self) -> None:
        if 0 < len(self._key()) < len(self._key_parts):
            raise ValueError("Give every part of the key, or none.")
        controls.names_to_purge(*self._arguments())

    def apply(self) -> None:
        controls.purge(*self._arguments())

    def record(self) -> str:
        return self._describe("one key of " if self.is_bound and self._key() else "")

    def question(self) -> str:
        key = ", ".join(self._key()) if self.is_bound else ""
        return self._describe(f"the key {key} of " if key else "") + "?"

    def _describe(self, key: str) -> str:
        tenant = self.is_bound and self.cleaned_data.get("tenant")
        return f"Purge {key}{self.target}" + (f" for tenant {tenant}" if tenant else "")


class Erase(Control):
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

    def check(self) -> None:
        find_erased(**self._arguments())

    def apply(self) -> None:
        controls.erase(**self._arguments())

    def record(self) -> str:
        given = self.cleaned_data
        return (
            f"Erase tenant {given['tenant']}"
            if given["tenant"]
            else f"Erase a row of {given['model']}"
        )

    def question(self) -> str:
        given = self.cleaned_data
        return f"Erase {given['model']} {given['pk']}?" if given["pk"] else super().question()


CONTROLS: dict[str, type[Control]] = {
    control.title.lower(): control for control in (Enable, Disable, Canary, Shadow, Purge, Erase)
}
