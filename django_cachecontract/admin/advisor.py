"""The advisor's page: a form that starts a recording, and the advice from the last one."""

from __future__ import annotations

from typing import Any

from django import forms

from ..advisor import advice, recordings, report
from ..monitoring import wording


class RecordingForm(forms.Form):
    minutes = forms.IntegerField(
        label="Minutes to record", min_value=1, max_value=recordings.MAX_SECONDS // 60, initial=5
    )


def page() -> dict[str, Any]:
    if (recording := recordings.latest()) is None:
        return {}
    found = advice.advise(recording)
    return {
        "advice": found,
        "time_left": found.seconds_left and wording.duration(found.seconds_left),
        "summary": report.summary(found),
        "titles": report.CACHE_TITLES,
        "rows": [
            [*zip(report.CACHE_TITLES, report.cache_row(m), strict=True)] for m in found.cache
        ],
        "left_out": [(each.model, each.objection) for each in found.leave],
        "loops": found.loops[: report.MAX_LOOPS],
    }
