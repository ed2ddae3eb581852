"""A pytest plugin that says which tests were left out, and fails them where none may be."""

import os
from collections import Counter, defaultdict

import pytest


def _reason(report):
    return report.longrepr[2].removeprefix("Skipped: ")


def _refuse_skip(report):
    required = os.environ.get("CACHECONTRACT_REQUIRE_ALL") == "1"
    if required and report.skipped and not hasattr(report, "wasxfail"):
        report.longrepr = f"CACHECONTRACT_REQUIRE_ALL=1 allows no skip: {_reason(report)}"
        report.outcome = "failed"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _refuse_skip((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return _refuse_skip((yield))


def pytest_terminal_summary(terminalreporter):
    left_out = defaultdict(Counter)
    for report in terminalreporter.stats.get("skipped", []):
        left_out[_reason(report)][report.nodeid.partition("::")[0]] += 1
    if left_out:
        terminalreporter.section("suites left out", yellow=True)
    for reason, files in left_out.items():
        terminalreporter.line(f"{reason}:")
        for file, count in sorted(files.items()):
            terminalreporter.line(f"    {file} ({count} skipped)")
