from __future__ import annotations

import getpass
import os
import socket
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from django.core.management.base import BaseCommand

from ...conf import positive_number
from ...contracts.contract import Contract
from ...operations import actions


class Verb:
    """Its docstring is its help. ``run()`` takes the parsed arguments."""

    run: Callable[..., None]

    def __init__(self, command: BaseCommand, verbosity: int) -> None:
        self.command, self.verbosity = command, verbosity

    @classmethod
    def name(cls) -> str:
        return cls.__name__.removesuffix("Verb").lower()

    @staticmethod
    def add_arguments(parser: ArgumentParser) -> None:
        pass

    def recorded(self, text: str, contract: Contract | None = None) -> AbstractContextManager[None]:
        """For a ``with`` block that belongs in the dashboard's history."""
        try:
            user = os.environ.get("SUDO_USER") or getpass.getuser()
        except (KeyError, OSError):  # A container's user may have no name.
            user = "somebody"
        return actions.recorded(text, contract, f"{user} on {socket.gethostname()}, by command")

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
