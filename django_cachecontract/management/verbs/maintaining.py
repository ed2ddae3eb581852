"""The verbs for deployment and upkeep."""

from __future__ import annotations

from argparse import ArgumentParser

from django.core.management.base import CommandError
from tqdm import tqdm

from ...backends.redis.client import redis_client
from ...counters import controls as counters
from ...counters.folding import When
from ...events import controls as subscriptions
from ...events import publishing
from ...events import registry as subscribers
from ...exceptions import ListTooLong
from ...monitoring.wording import count
from ...operations import draining, triggers, warming
from ...operations.databases import on_each
from .base import Verb, add_contract, whole_number


class _OutboxVerb(Verb):
    def check_outboxes(self, in_a_test: str) -> None:
        """Raises if there is none, and warns of those that must be left alone."""
        for alias, is_open in on_each(lambda database, state: state.is_open).items():
            if is_open:
                advice = f"In a TestCase, call django_cachecontract.testing.{in_a_test}()."
                self.command.stderr.write(f"Skipped {alias!r}, which is in a transaction. {advice}")


class DrainVerb(_OutboxVerb):
    """Deliver the changes that writers left in the outbox, and fold counters."""

    @staticmethod
    def add_arguments(parser: ArgumentParser) -> None:
        group, amounts = parser.add_mutually_exclusive_group(), "the amounts that were set aside"
        group.add_argument("--retry", metavar="COUNTER", help=f"first queue again {amounts}")
        group.add_argument("--discard", metavar="COUNTER", help=f"first delete {amounts}")

    def run(self, retry: str | None, discard: str | None, **options: object) -> None:
        self.check_outboxes("fold_counters")
        if given := retry or discard:
            try:
                label = counters.find(given)
            except LookupError as error:
                raise CommandError(error) from error
            done, act = ("Retried", counters.retry) if retry else ("Discarded", counters.discard)
            with self.recorded(f"{done} the amounts that {label} set aside"):
                self.say(f"{done} {count(act(label), 'amount')}.")
        delivered, redis = draining.drain(), redis_client()
        if folded := draining.fold(When.NOW):
            self.say(f"Folded {count(folded, 'step')} into counters.")
        if redis and redis.breaker.is_open:
            raise CommandError("Redis is out of reach. Processes are following the outbox instead.")
        self.say(f"Delivered {count(delivered, 'change')}." if redis else "Tidied the outbox.")


class PublishVerb(_OutboxVerb):
    """Give subscribers the events that wait for them. Or pause, resume or resend to one."""

    CONTROLS = {
        "pause": (subscriptions.pause, "Paused"),
        "resume": (subscriptions.resume, "Resumed"),
        "resend": (subscriptions.resend, "Asked to resend everything to"),
    }

    @staticmethod
    def add_arguments(parser: ArgumentParser) -> None:
        parser.add_argument("subscriber", nargs="?", help="its name; all of them if left out")
        group = parser.add_mutually_exclusive_group()
        for name, (act, _) in PublishVerb.CONTROLS.items():
            group.add_argument(f"--{name}", action="store_true", help=act.__doc__)

    def run(self, subscriber: str | None, **options: object) -> None:
        self.check_outboxes("deliver_events")
        try:
            names = [each.name for each in subscribers.chosen(subscriber)]
        except LookupError as error:
            raise CommandError(error) from error
        for act, done in (control for name, control in self.CONTROLS.items() if options[name]):
            if subscriber is None:
                raise CommandError("Name the subscriber.")
            with self.recorded(f"{done} the subscriber {names[0]}"):
                act(subscriber)
            return self.say(f"{done} {names[0]}.")
        self.say(f"Delivered {count(publishing.catch_up(subscriber), 'event')}.")
        chosen = [each for each in subscriptions.status() if each.name in names]
        for name in sorted({each.name for each in chosen if each.paused}):
            self.say(f"{name} is paused. Resume it with `publish {name} --resume`.")
        failing = [each for each in chosen if each.failures and not each.paused]
        if errors := [f"{each.name}: {each.last_error}" for each in failing]:
            hint = "A failed subscriber waits before its next try. --resume ends the wait."
            raise CommandError("\n".join([*errors, hint]))
        return None


class WarmVerb(Verb):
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


class TriggersVerb(Verb):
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
