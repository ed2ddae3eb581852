"""The benchmark runs, and refuses wrong answers. Its timings are never asserted on."""

import os
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from importlib.util import find_spec
from io import StringIO
from pathlib import Path

import pytest
from django.core.management import CommandError, call_command
from django.db.models.signals import post_save

from testproject.benchmark import report, runner
from testproject.benchmark.catalog import WORKLOADS
from testproject.benchmark.management.commands.benchmark import Command
from testproject.benchmark.systems import SYSTEMS
from testproject.benchmark.workloads.checks import CheckFailed, served_from
from tests.harness import ROOT, find_program
from tests.harness.released import RELEASE


@pytest.fixture
def programs():
    find_program("postgres")
    find_program("redis-server")


def benchmark(*arguments):
    output = StringIO()
    call_command(Command(), "--quick", *arguments, stdout=output)
    return output.getvalue()


def test_every_workload_gets_right_answers(programs):
    arguments = ["benchmark", "--quick", "--only", "all", "--against", "orm", "handwritten"]
    done = subprocess.run(
        [sys.executable, "manage.py", *arguments],
        cwd=ROOT,
        env={"PATH": os.environ["PATH"]},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    for workload in WORKLOADS.values():
        if f"Left out: {workload.needs} " not in done.stdout:
            for line in workload.lines:
                assert f"\n| {line.title} |" in done.stdout


def test_a_missing_peer_is_reported_as_left_out(programs, monkeypatch):
    monkeypatch.setitem(SYSTEMS, "cacheops", replace(SYSTEMS["cacheops"], app="no_such_app"))
    output = benchmark("--only", "save", "--against", "cacheops")
    assert "Left out: cacheops is not installed." in output
    assert "| Workload | Ours | Result |" in output
    assert "cacheops left out |" in output


def test_another_commit_takes_turns_with_its_own_code(programs):
    with runner.running(["ours", "ours before"], commit=RELEASE) as (workers, _):
        found = [worker.submit(find_spec, "django_cachecontract") for worker in workers.values()]
        ours, before = (Path(each.result().origin) for each in found)
        [medians], _ = runner.measure(WORKLOADS["row"], workers, quick=True)
    assert ours.is_relative_to(ROOT) and not before.is_relative_to(ROOT)
    [row] = report.rows(WORKLOADS["row"], [medians], others=[])
    assert "x the other commit's" in row


def test_a_profile_shows_the_package_and_not_the_checks(programs):
    output = benchmark("--profile", "row")
    assert "contracts.py" in output
    assert "same_rows" not in output


def test_a_missing_server_is_named(monkeypatch):
    monkeypatch.setattr("shutil.which", lambda name, path: None)
    with pytest.raises(CommandError, match="postgres is not installed"):
        benchmark()


def stop_invalidating():
    from testproject.benchmark.clients import handwritten

    post_save.disconnect(handwritten.invalidate, handwritten.Product)


def test_a_stale_answer_stops_the_run(programs):
    workload = replace(WORKLOADS["save"], others=(), subject="handwritten")
    with runner.running(["handwritten"]) as (workers, _):
        runner.measure(workload, workers, quick=True)
        workers["handwritten"].submit(stop_invalidating).result()
        with pytest.raises(CheckFailed, match="While handwritten ran"):
            runner.measure(workload, workers, quick=True)


@pytest.mark.parametrize("reads", [{}, {"redis": 20}, {"process": 10, "miss": 10}])
def test_reads_from_another_tier_stop_the_run(reads):
    totals = Counter(process=1000)
    with pytest.raises(CheckFailed), served_from("process", totals.copy):
        totals.update(reads)


@pytest.mark.parametrize(
    ("name", "medians", "result"),
    [
        (
            "rows",
            {"ours": 1, "handwritten": 10, "cacheops": 50, "cachalot": 39},
            "10.00x as fast as hand-written (target 10x: met); "
            "39.00x as fast as best ORM cache (target 40x: **missed**)",
        ),
        (
            "save",
            {"ours": 3, "orm": 1, "cacheops": 6},
            "costs 3.00x plain (limit 2x: **missed**); costs 0.50x cacheops (limit 0.5x: met)",
        ),
    ],
)
def test_a_row_says_which_targets_were_met(name, medians, result):
    [row] = report.rows(WORKLOADS[name], [medians], others=[])
    assert row.endswith(f"| {result} |")
