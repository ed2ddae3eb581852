"""The fixtures are described in tests/harness/__init__.py."""

pytest_plugins = ["tests.harness.controlled", "tests.harness.fixtures", "tests.harness.skips"]
