"""The verbs for deployment and upkeep."""

from __future__ import annotations

from argparse import ArgumentParser

from django.core.management.base import CommandError
from tqdm import tqdm

from ...backends.redis.client import redis_client
from ...exceptions import ListTooLong
from ...monitoring.wording import count
from ...operations import draining, triggers, warming
from ...operations.databases import on_each
from .base import Verb, add_contract, whole_number


class Drain(Verb):
    """Deliver the changes that writers left in the outbox."""

    def run(self, **options: object) -> None:
        on_each(lambda database, transaction: None)  # Says so if there is no outbox.
        delivered, redis = draining.drain(), redis_client()
        if redis and redis.breaker.is_open:
            raise CommandError("Redis is out of reach. Processes are following the outbox instead.")
        self.say(f"Delivered {count(delivered, 'change')}." if redis else "Tidied the outbox.")


class Warm(Verb):
    """Fill Redis, newest rows first. After an interruption, it skips what is already cached."""

    @staticmethod
    def add_arguments(parser: ArgumentParser) -> None:
        add_contract(parser)
        parser.add_argument("--tenant", help="the tenant's primary key")
        parser.add_argument("--rate", type=whole_number, default=warming.RATE, help="keys a second")
        parser.add_argument("--limit", type=whole_number, help="keys per contract")

    def run(
        self,
        contract: str | None,
        tenant: str | None,
        rate: int,
        limit: int | None,
        **options: object,
    ) -> None:
        try:
            for each in warming.chosen(contract, tenant):
                # None leaves it to tqdm, which draws only on a terminal.
                hidden = None if self.verbosity else True
                with tqdm(desc=each.label, unit=" rows", leave=False, disable=hidden) as bar:
                    if not bar.disable:
                        bar.reset(sum(rows.count() for rows in warming.sources(each, tenant)))
                    keys = warming.warm(each, tenant, rate=rate, limit=limit, progress=bar.update)
                self.say(f"{each.label}: {count(keys, 'key')} warm")
        except ListTooLong as error:
            raise CommandError(error) from error
        except KeyboardInterrupt:
            raise CommandError("Interrupted. What was loaded is cached.", returncode=130) from None


class Triggers(Verb):
    """Check, install or uninstall the triggers for outside_writers."""

    @staticmethod
    def add_arguments(parser: ArgumentParser) -> None:
        choices = ["check", "install", "uninstall"]
        parser.add_argument("action", nargs="?", type=str.lower, choices=choices, default="check")

    def run(self, action: str, **options: object) -> None:
        if action == "uninstall":
            for alias, before in on_each(triggers.uninstall).items():
                self.say(f"{alias}: dropped {count(len(before.unneeded), 'trigger')}")
            return
        if action == "install":
            on_each(triggers.install)
        problems = []
        for alias, found in on_each(triggers.survey).items():
            self.say(f"{alias}: triggers cover {', '.join(found.covered) or 'no table'}")
            if spare := len(found.unneeded + found.outdated):
                self.say(f"{alias}: `triggers install` would drop {count(spare, 'trigger')}")
            problems += [f"{what}, in {alias!r}. {hint}" for what, hint in found.problems()]
        if problems:
            raise CommandError("\n".join(problems))
