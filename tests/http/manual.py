"""The examples in docs/http.md."""

import re

from tests.harness import ROOT


def example(containing):
    blocks = re.findall(r"^```\w+\n(.*?)^```", (ROOT / "docs/http.md").read_text(), re.M | re.S)
    [found] = [block for block in blocks if containing in block]
    return found


def run(source):
    names = {"__name__": __name__}
    exec(source, names)
    return names
