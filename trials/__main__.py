"""Counts a site's SELECTs under each cache, and checks its pages against the uncached site's."""

import argparse
import json
import os
import shutil
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

SYSTEMS = {"none": "No cache", "cachalot": "cachalot", "cachecontract": "django-cachecontract"}


def run(site, folder, system, action):
    environment = {"TRIAL_SYSTEM": system, "TRIAL_FOLDER": str(folder), "PYTHONHASHSEED": "0"}
    command = [sys.executable, "-m", "trials.visit", site, action]
    subprocess.run(command, env=os.environ | environment, check=True)


def report_of(site, folder, system):
    """Each system starts from its own copy of the same data."""
    original = folder / "original.sqlite3"
    if not original.exists():
        (folder / "none.sqlite3").unlink(missing_ok=True)
        run(site, folder, "none", "build")
        (folder / "none.sqlite3").rename(original)
    shutil.copy(original, folder / f"{system}.sqlite3")
    run(site, folder, system, str(report := folder / f"{system}.json"))
    return json.loads(report.read_text())


def problems(reports):
    expected, counted = reports["none"]["steps"], reports["none"]["counted"]
    for path, page in expected[counted[-1]]["pages"].items():
        if not page.startswith("200"):
            yield f"{path} answers {page[:3]}"
    for (_, before), (title, after) in pairwise(expected.items()):
        if title not in counted and before["pages"] == after["pages"]:
            yield f"{title}: no page changed, so this step proves nothing"
    for system, report in reports.items():
        for title, step in report["steps"].items():
            for path, page in step["pages"].items():
                if page != expected[title]["pages"][path]:
                    yield f"{title}: {path} differs under {system}"


def main():
    parser = argparse.ArgumentParser(prog="python -m trials", description=__doc__)
    parser.add_argument("site", choices=["pretalx", "wagtail"])
    parser.add_argument("folder", type=Path, help="for its databases, and each page and SELECT")
    arguments = parser.parse_args()
    folder = arguments.folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)

    reports = {system: report_of(arguments.site, folder, system) for system in SYSTEMS}
    counted = reports["none"]["counted"]
    print(f"| SELECTs | {' | '.join(counted)} |\n|---|{'--:|' * len(counted)}")
    for system, report in reports.items():
        counts = [str(len(report["steps"][title]["selects"])) for title in counted]
        print(f"| {SYSTEMS[system]} | {' | '.join(counts)} |")
    found = list(problems(reports))
    writes = len(reports["none"]["steps"]) - 1
    print("", *found or [f"Every page is identical after each of {writes} writes."], sep="\n")
    return bool(found)


sys.exit(main())
