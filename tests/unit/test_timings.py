"""When the timings of a validation admit a graph."""

import pytest

from xpcompile._core.dispatch.timings import Timing, ValidationResult
from xpcompile._core.function import reasons
from xpcompile._core.util.errors import Failure


def judge(*microseconds, is_last=False):
    result = ValidationResult("graph")
    for plain, graph in microseconds:
        assert result.gain is result.refusal is None, "decided too early"
        result.weigh(Timing(plain * 1e-6, graph * 1e-6), is_last=is_last)
    return result


def test_clear_win_needs_one_timing():
    assert judge((10_000, 1000)).gain > 0


def test_close_race_goes_by_the_best_of_three():
    assert judge((1000, 1200), (1500, 900), (1100, 950)).gain == pytest.approx(100e-6)


def test_one_timing_does_where_the_budget_allows_no_more():
    assert judge((1000, 900), is_last=True).gain == pytest.approx(100e-6)


def test_tiny_call_that_is_slow_only_in_its_validation():
    assert judge((150, 30), (5, 30), (3, 30)).refusal is reasons.SLOWER


@pytest.mark.parametrize(("graph", "is_admitted"), [(30, True), (45, False)])
def test_tiny_call_needs_a_margin(graph, is_admitted):
    result = judge(*[(50, graph)] * (32 if is_admitted else 3))
    assert (result.gain is not None, result.refusal is None) == (is_admitted, is_admitted)


def test_quick_call_that_warms_up_late():
    assert judge(*[(101, 63)] * 12, (20, 63)).refusal is reasons.SLOWER


def test_wide_win_over_a_quick_call_needs_few_timings():
    assert judge(*[(200, 20)] * 3).gain == pytest.approx(180e-6)


def test_a_rare_slow_call_casts_no_doubt():
    result = judge((10_000, 1000))
    for seconds in ([1.0] + [1e-3] * 10) * 100:
        result.note_call(seconds)
    assert result.gain > 0


def test_mixed_calls_are_validated_again_ever_more_rarely():
    result, validations = judge((10_000, 1000)), 0
    for seconds in [1.0, 1e-3] * 1000:
        result.note_call(seconds)
        if result.gain is None:
            result.weigh(Timing(1e-2, 1e-3), is_last=False)
            validations += 1
    assert 1 <= validations < 10


def test_a_wrong_graph_gets_no_second_chance():
    result = judge((10_000, 1000))
    result.refusal = wrong = Failure("it is wrong")
    for _ in range(100):
        result.note_call(1.0)
    assert result.refusal is wrong
