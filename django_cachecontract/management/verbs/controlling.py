"""The verbs that change what is served."""

from __future__ import annotations

from argparse import ArgumentParser

from ...models import Switch
from ...operations import controls
from ...operations.arguments import find_contract
from .base import Verb, add_contract


class _Switching(Verb):
    mode: str

    @staticmethod
    def add_arguments(parser: ArgumentParser) -> None:
        add_contract(parser)

    def run(self, contract: str | None, percent: str = "100", **options: object) -> None:
        controls.set_switch(contract, self.mode, percent)
        # All of them, since one for every contract overrules one for a single contract.
        switches = controls.switches()
        for label, (mode, share) in sorted(switches.items()):
            name = "Every contract" if label == Switch.ALL else label
            self.say(f"{name}: {mode}" + (f", for {share}% of tenants" if share < 100 else ""))
        if Switch.ALL not in switches:
            self.say(f"Every {'other ' if switches else ''}contract: on")


class Disable(_Switching):
    """Send reads to the database. Invalidation goes on, so enabling is safe."""

    mode = Switch.Mode.OFF


class Enable(_Switching):
    """Undo disable, canary or shadow."""

    mode = Switch.Mode.ON


class Canary(_Switching):
    """Cache for a stable share of the tenants only."""

    mode = Switch.Mode.ON

    @staticmethod
    def add_arguments(parser: ArgumentParser) -> None:
        add_contract(parser)
        parser.add_argument("--percent", required=True, help="of the tenants, from 0 to 100")


class Shadow(_Switching):
    """Serve from the database, and count what the cache would have done."""

    mode = Switch.Mode.SHADOW

    @staticmethod
    def add_arguments(parser: ArgumentParser) -> None:
        add_contract(parser)
        parser.add_argument("--percent", default="100", help="of the tenants, from 0 to 100")


class Purge(Verb):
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
        controls.purge(contract, tenant, key)
        what = find_contract(contract).label if contract else "everything"
        whose = "" if tenant is None else f" for the tenant {tenant}"
        self.say(f"Purged {'a key of ' if key else ''}{what}{whose}.")


class Erase(Verb):
    """Remove a tenant's or a row's bytes from Redis, the outbox, the statistics and memory."""

    @staticmethod
    def add_arguments(parser: ArgumentParser) -> None:
        parser.add_argument("model", nargs="?", help="app.Model")
        parser.add_argument("pk", nargs="*", default=[], help="the row's primary key")
        parser.add_argument("--tenant", help="the tenant's primary key")

    def run(self, model: str | None, pk: list[str], tenant: str | None, **options: object) -> None:
        deleted = controls.erase(tenant, model, pk or None)
        self.say(f"Erased. Keys deleted from Redis: {deleted:,}.")


class Reset(Verb):
    """Invalidate everything, as after restoring a database."""

    @staticmethod
    def add_arguments(parser: ArgumentParser) -> None:
        parser.add_argument(
            "--unlist",
            action="store_true",
            help="also stop tracking what only other releases' contracts depend on",
        )

    def run(self, unlist: bool, **options: object) -> None:
        dropped = controls.reset(unlist=unlist)
        self.say("Invalidated everything.")
        if unlist:
            self.say(f"Watches unlisted: {dropped:,}.")
