"""Runs the manual's examples. A code block whose first line names a file is part of that file."""

import re
from collections import defaultdict
from types import ModuleType

from tests.harness import ROOT

_BLOCK = re.compile(r"^```\w+\n\{?# ([\w/]+\.\w+)(?: #\})?\n(.*?)^```", re.MULTILINE | re.DOTALL)


def files_in(page):
    files = defaultdict(str)
    for path, code in _BLOCK.findall((ROOT / "docs" / page).read_text()):
        files[path] += code
    return dict(files)


def run_example(page, path):
    """As a module, with the example shop standing for the manual's `shop` app."""
    module = ModuleType(path.removesuffix(".py").replace("/", "."))
    code = files_in(page)[path].replace("from shop.", "from testproject.shop.")
    exec(compile(code, f"{page}:{path}", "exec"), vars(module))
    return module
