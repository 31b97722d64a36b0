import numpy as np
import pytest

from marl_wm_envs import DataError, average_performance, backward_transfer, forward_transfer

NAN = np.nan
# Three tasks, each evaluated twice in every period.
SCORES = [[40, 0, 0], [80, 10, 0], [70, 50, 5], [60, 90, 5], [55, 95, 30], [50, 100, 60]]
AFRESH = [[40, NAN, NAN], [80, NAN, NAN], [NAN, 20, NAN], [NAN, 80, NAN], [NAN, NAN, 40], [NAN, NAN, 60]]


def test_values_worked_out_by_hand():
    assert average_performance(SCORES) == 70
    assert forward_transfer(SCORES, AFRESH) == (0 + 20 - 5) / 3
    assert backward_transfer(SCORES) == pytest.approx((-30 + 10 + 0) / 3)


def test_one_task_has_no_backward_transfer():
    assert backward_transfer([[10], [30]]) == 0


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: average_performance([1, 2]), r"\[evaluations, tasks\]"),
        (lambda: average_performance([[]]), r"\[evaluations, tasks\]"),
        (lambda: backward_transfer(SCORES[:5]), "as many evaluations"),
        (lambda: backward_transfer([[1, 2], [3]]), "ragged"),
        (lambda: average_performance(AFRESH), "NaN"),
        (lambda: forward_transfer(SCORES, SCORES[::2]), r"\(6, 3\).*\(3, 3\)"),
    ],
)
def test_bad_tables_are_explained(call, cause):
    with pytest.raises(DataError, match=cause):
        call()
