from __future__ import annotations

from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable
from typing import Any

from django.core.management.base import BaseCommand

from ...conf import positive_number


class Verb:
    """Its docstring is its help. ``run()`` takes the parsed arguments."""

    run: Callable[..., None]

    def __init__(self, command: BaseCommand, verbosity: int) -> None:
        self.command, self.verbosity = command, verbosity

    @staticmethod
    def add_arguments(parser: ArgumentParser) -> None:
        pass

    def say(self, text: str) -> None:
        if self.verbosity:
            self.command.stdout.write(text)


def add_contract(parser: ArgumentParser, **options: Any) -> None:
    options = {"help": "app.Model.name; all contracts if left out", **options}
    parser.add_argument("contract", nargs="?", **options)


def whole_number(text: str) -> int:
    number = positive_number(text)
    if not number or number % 1:
        raise ArgumentTypeError(f"{text!r} isn't a positive whole number")
    return int(number)


def seconds(text: str) -> float:
    if not (number := positive_number(text)) and text.strip("0."):
        raise ArgumentTypeError(f"{text!r} isn't a number of seconds")
    return number or 0
