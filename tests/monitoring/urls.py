"""The examples of docs/monitoring.md, run as they are written there."""

import re

from testproject.urls import urlpatterns as shop_patterns
from tests.harness import ROOT

MANUAL = (ROOT / "docs/monitoring.md").read_text()


def example(containing, **names):
    [code] = [b for b in re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL) if containing in b]
    exec(code, names)
    return names


urlpatterns = [
    *example("AdminSite")["urlpatterns"],
    *example("prometheus.metrics")["urlpatterns"],
    *shop_patterns,
]
