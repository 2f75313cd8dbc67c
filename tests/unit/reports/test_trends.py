"""The figures and remarks that compare a job's two periods."""

import pytest

from nestguard.reports import terminal, trends
from nestguard.reports.trends import Change, Spend


def change(previous, latest):
    return Change("job", Spend(*previous), Spend(*latest), is_established=True)


def test_a_change_has_no_made_up_digits():
    def shown(*changes):
        return [str(row[2]) for row in terminal.cells(trends.figures(changes))]

    large, tiny = change((1, 10_904_700), (1, 25_465_900)), change((0, 0), (1, 400))
    assert shown(large) == ["+$14.57"]
    assert shown(large, tiny) == ["+$14.5612", "+$0.0004"]


@pytest.mark.parametrize(
    ("latest", "remark"),
    [((8, 600), "more runs"), ((4, 300), "-25% per run"), ((2, 300), "+50% per run")],
)
def test_cheaper_runs_do_not_explain_a_rise(latest, remark):
    assert change((4, 400), latest).remark == remark
