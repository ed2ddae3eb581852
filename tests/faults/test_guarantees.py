import re

from tests.harness import ROOT


def test_every_test_that_the_guarantees_name_exists():
    named = set(re.findall(r"`(test_\w+)`", (ROOT / "docs/guarantees.md").read_text()))
    source = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))

    assert len(named) > 40
    assert named - set(re.findall(r"^def (test_\w+)\(", source, re.MULTILINE)) == set()
