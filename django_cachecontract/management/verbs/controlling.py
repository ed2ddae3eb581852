"""The verbs that change what is served."""

from __future__ import annotations

from argparse import ArgumentParser

from ...backends.redis.client import redis_client
from ...contracts import registry
from ...contracts.contract import Contract
from ...models import Switch
from ...operations import controls, subjects, switches
from ...operations.arguments import find_contract
from .base import Verb, add_contract


class _SwitchingVerb(Verb):
    mode: str

    @staticmethod
    def add_arguments(parser: ArgumentParser) -> None:
        add_contract(parser)

    def run(self, contract: str | None, percent: str = "100", **options: object) -> None:
        label = controls.switch_name(contract)
        found = registry.of_kind(Contract).get(label)
        share = str(percent).strip().removesuffix("%")
        text = f"{self.name().capitalize()} {'every contract' if label == Switch.ALL else label}"
        with self.recorded(text + (f" for {share}% of tenants" if share != "100" else ""), found):
            controls.set_switch(contract, self.mode, percent)
        self.say("\n".join(switches.explain(found, controls.switches())))


class DisableVerb(_SwitchingVerb):
    """Send reads to the database. Invalidation goes on, so enabling is safe."""

    mode = Switch.Mode.OFF


class EnableVerb(_SwitchingVerb):
    """Undo disable, canary or shadow."""

    mode = Switch.Mode.ON


class CanaryVerb(_SwitchingVerb):
    """Cache for a stable share of the tenants only."""

    mode = Switch.Mode.ON

    @staticmethod
    def add_arguments(parser: ArgumentParser) -> None:
        add_contract(parser)
        parser.add_argument("--percent", required=True, help="of the tenants, from 0 to 100")


class ShadowVerb(_SwitchingVerb):
    """Serve from the database, and count what the cache would have done."""

    mode = Switch.Mode.SHADOW

    @staticmethod
    def add_arguments(parser: ArgumentParser) -> None:
        add_contract(parser)
        parser.add_argument("--percent", default="100", help="of the tenants, from 0 to 100")


class PurgeVerb(Verb):
    """Invalidate a key, a contract, a tenant or everything."""

    @staticmethod
    def add_arguments(parser: ArgumentParser) -> None:
        add_contract(parser, help="app.Model.name")
        parser.add_argument("--tenant", help="the tenant's primary key")
        parser.add_argument("--key", nargs="+", metavar="VALUE", help="one value per key field")
        parser.add_argument("--all", action="store_true", dest="everything", help="everything")

    def run(
        self,
        contract: str | None,
        tenant: str | None,
        key: list[str] | None,
        everything: bool,
        **options: object,
    ) -> None:
        if everything == any(given is not None for given in (contract, tenant, key)):
            raise ValueError("Name a contract or a --tenant, or else give --all.")
        found = None if contract is None else find_contract(contract, or_counter=True)
        controls.keys_to_purge(found, tenant, key)
        what = f"{'a key of ' if key else ''}{found.label if found else 'everything'}"
        what += "" if tenant is None else f" for the tenant {tenant}"
        with self.recorded(f"Purge {what}", found):
            controls.purge(found, tenant, key)
        self.say(f"Purged {what}.")
        for subject in subjects.of_purge(found, tenant, key):
            self.say(subject.text)


class EraseVerb(Verb):
    """Remove a tenant's or a row's bytes from Redis, the outbox, the statistics and memory."""

    @staticmethod
    def add_arguments(parser: ArgumentParser) -> None:
        parser.add_argument("model", nargs="?", help="app.Model")
        parser.add_argument("pk", nargs="*", default=[], help="the row's primary key")
        parser.add_argument("--tenant", help="the tenant's primary key")

    def run(self, model: str | None, pk: list[str], tenant: str | None, **options: object) -> None:
        with self.recorded(f"Erase a row of {model}" if model else f"Erase tenant {tenant}"):
            deleted = controls.erase(tenant, model, pk or None)
        self.say(f"Erased. Keys deleted from Redis: {deleted:,}." if redis_client() else "Erased.")
        for subject in subjects.of_erasure(tenant, model, pk or None):
            self.say(subject.text)


class ResetVerb(Verb):
    """Invalidate everything, as after restoring a database."""

    @staticmethod
    def add_arguments(parser: ArgumentParser) -> None:
        parser.add_argument(
            "--unlist",
            action="store_true",
            help="also stop tracking what only other releases' contracts depend on",
        )

    def run(self, unlist: bool, **options: object) -> None:
        with self.recorded("Reset"):
            dropped = controls.reset(unlist=unlist)
        self.say("Invalidated everything.")
        if unlist:
            self.say(f"Watches unlisted: {dropped:,}.")
