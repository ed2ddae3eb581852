from __future__ import annotations

from argparse import ArgumentParser

from ... import clock
from ...advisor import advice, recordings, report
from ...monitoring import periods, wording
from .base import Verb, whole_number


class SuggestVerb(Verb):
    """Record the site's traffic, then say what is worth caching."""

    @staticmethod
    def add_arguments(parser: ArgumentParser) -> None:
        parser.add_argument("--seconds", type=whole_number, default=300, help="to record (300)")
        parser.add_argument("--last", action="store_true", help="show the last recording again")
        parser.add_argument("--json", action="store_true")

    def run(self, seconds: int, last: bool, json: bool, **options: object) -> None:
        if last:
            if (recording := recordings.latest()) is None:
                raise LookupError("Nothing has been recorded yet. Leave out --last.")
        else:
            recording = recordings.start(seconds)
            with self.recorded(f"Record traffic for {wording.duration(seconds)}"):
                if self.verbosity and not json:
                    self.say(f"Recording for {wording.duration(seconds)}. Let the site be used.")
            clock.sleep(max(0, recording.end + recordings.GRACE - periods.now()))
        found = advice.advise(recording)
        text = "\n".join(report.as_text(found))
        self.command.stdout.write(wording.as_json(found) if json else text)
