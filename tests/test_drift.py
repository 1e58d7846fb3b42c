"""Statistics for comparing runs, and parsing of the comparison criteria."""

import html
import math

import mistune
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from gemmlab.errors import InputError
from gemmlab.params.comparison import VIEWS, Criteria
from gemmlab.render.summary import escape_markdown
from gemmlab.stats import drift


@given(st.lists(st.floats(-6, 6), min_size=1, max_size=40))
def test_benjamini_hochberg_matches_scipy(scores):
    adjusted = stats.false_discovery_control(stats.norm.sf(scores))
    assert list(drift.apply_benjamini_hochberg(np.array(scores))) == list(
        adjusted <= drift.FALSE_DISCOVERY_RATE
    )


@pytest.mark.parametrize(("rms", "max_false_rate"), [(0.04, 0.001), (0.08, 0.005), (0.12, 0.06)])
def test_false_regression_rate_is_bounded_for_any_result_count(rms, max_false_rate):
    rng = np.random.default_rng(0)
    for result_count in (5, 50, 500):
        trials = rng.normal(0, rms, (1000, result_count)) / Criteria().drift
        assert (
            np.mean([any(drift.apply_benjamini_hochberg(scores.tolist())) for scores in trials])
            <= max_false_rate
        )


def test_moderate_slowdown_is_significant_only_in_many_results():
    one_slow, many_slow = np.zeros(50), np.zeros(50)
    one_slow[0] = many_slow[:25] = math.log(1.35) / Criteria().drift
    assert (
        sum(drift.apply_benjamini_hochberg(one_slow)),
        sum(drift.apply_benjamini_hochberg(many_slow)),
    ) == (0, 25)


def test_outlier_limit_tracks_fleet_spread_and_ignores_outliers():
    log_speeds = np.random.default_rng(0).normal(0, 0.05, 200)
    limit = drift.compute_outlier_threshold(log_speeds, 0.12, 200)
    assert np.abs(log_speeds).max() < limit < 0.3
    assert (
        drift.compute_outlier_threshold(np.append(log_speeds, [-2.0] * 10), 0.12, 210)
        < 1.15 * limit
    )
    assert drift.compute_outlier_threshold(np.zeros(200), 0.12, 200) == pytest.approx(math.log(1.1))


def simulate_outlier_rate(node_count, spread, fleet_count, slowdown=1.0):
    """Return the fraction of simulated fleets with a slow outlier in any of four dtypes."""
    fleets = np.random.default_rng(0).normal(0, spread, (fleet_count, 4, node_count))
    fleets[..., 0] -= math.log(slowdown)
    limits = np.apply_along_axis(
        drift.compute_outlier_threshold, 2, fleets, Criteria().drift, 4 * node_count
    )
    return (np.median(fleets, 2) - fleets.min(2) > limits).any(1).mean()


@pytest.mark.parametrize("spread", [0.05, 0.12])
@pytest.mark.parametrize("node_count", [3, 5, 8, 30])
def test_healthy_fleet_has_low_false_outlier_rate(node_count, spread):
    assert simulate_outlier_rate(node_count, spread, 1000) < 0.01


@pytest.mark.parametrize(("node_count", "slowdown"), [(3, 2.0), (8, 1.6), (30, 1.3)])
def test_slow_node_is_detected(node_count, slowdown):
    assert simulate_outlier_rate(node_count, 0.05, 100, slowdown) > 0.9


@given(st.dictionaries(st.integers(1, 9999), st.booleans(), min_size=1))
def test_gpu_crossover_is_first_size_above_last_loss(wins):
    last_loss = max((size for size, is_faster in wins.items() if not is_faster), default=0)
    expected = min((size for size in wins if size > last_loss), default=None)
    assert drift.find_crossover_size(list(wins), list(wins.values())) == expected


@given(st.integers(0, 5000), st.integers(0, 99), st.sampled_from(["", *VIEWS]))
def test_criteria_round_trip_through_notebook_parameters(threshold, rms, view):
    criteria = Criteria.parse(
        {"threshold": f"{threshold / 10}%", "drift": rms / 100, "view": view or None}
    )
    restored = Criteria.parse(criteria.to_parameters())
    assert (restored.threshold, restored.drift) == pytest.approx((threshold / 1000, rms / 100))
    assert restored.view == view


@pytest.mark.parametrize(
    ("parameters", "cause"),
    [
        ({"threshold": "25"}, "ambiguous"),
        ({"threshold": "-5%"}, "negative"),
        ({"drift": "lots"}, "not a number"),
        ({"view": "flet"}, "Did you mean 'fleet'"),
        ({"treshold": "5%"}, "Did you mean 'threshold'"),
    ],
)
def test_invalid_criteria_raise_descriptive_errors(parameters, cause):
    with pytest.raises(InputError, match=cause):
        Criteria.parse(parameters)


@given(st.lists(st.sampled_from([*"\\`*_[]()<>|~$#!@: a1", "http://a.example", "\n"])).map("".join))
def test_escaped_text_renders_literally_in_markdown(text):
    render = mistune.create_markdown(escape=False, plugins=["strikethrough", "url", "math"])
    line = f"x {text} x"
    assert render(escape_markdown(line)) == f"<p>{html.escape(' '.join(line.split()))}</p>\n"
