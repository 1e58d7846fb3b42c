"""A result that was skipped as redundant is compared through the result of its equivalent."""

from dataclasses import replace

import pytest

import gemmlab
from conftest import get_only_row
from gemmlab.commands.failure_policy import FailurePolicy
from gemmlab.commands.outcome import build_outcome
from gemmlab.records import Diagnostics, ErrorCode, Result
from gemmlab.stats.ratios import Estimate
from gemmlab.studies.autotune.selection import Fingerprint
from gemmlab.worker.spec import Case, Setup, Shape
from synthetic_runs import create_synthetic_run

CASE = Case(Shape.from_sizes(64, 64, 64), "f32")
KERNELS = {"on": "_MklMatMul", "off": "MatMul"}


def create_result(onednn, effective, seconds=1.0, case=CASE):
    timing = Estimate(seconds, seconds / 1.02, seconds * 1.02)
    diagnostics = Diagnostics(KERNELS[effective], "CPU:0")
    return Result(case, Setup(onednn=onednn), evidence=diagnostics, timing=timing)


def create_results(default, seconds=1.0):
    """Return results for oneDNN default, on and off. The setting equal to `default` is skipped."""
    other = "on" if default == "off" else "off"
    skipped = Result(CASE, Setup(onednn=default)).fail(ErrorCode.SAME_AS_DEFAULT, "the default")
    return [create_result("default", default, seconds), create_result(other, other), skipped]


def load_runs(directory, *runs, study="matmul", **criteria):
    paths = [
        create_synthetic_run(directory / f"run{i}", study, results).path
        for i, results in enumerate(runs)
    ]
    return gemmlab.load(*paths, **criteria)


@pytest.mark.parametrize("study", ["matmul", "precision"])
@pytest.mark.parametrize(
    ("defaults", "view"),
    [
        (["off", "on"], "upgrade"),
        (["on", "off"], "upgrade"),
        (["off", "off", "on"], "upgrade"),
        (["on", "off", "on", "off"], "fleet"),
    ],
)
def test_changed_onednn_default_does_not_trigger_failure_policy(tmp_path, study, defaults, view):
    report = load_runs(tmp_path, *map(create_results, defaults), study=study, view=view)
    assert not {"no-longer-runs", "unmatched"} & set(report.findings.code)
    FailurePolicy.parse(["regressed"]).check(build_outcome(report), measured_now=False)


@pytest.mark.parametrize("is_reversed", [False, True])
def test_default_result_substitutes_for_skipped_result(tmp_path, is_reversed):
    runs = [create_results("off", seconds=1.0), [create_result("off", "off", seconds=3.0)]]
    runs[1].append(create_result("on", "on"))
    report = load_runs(tmp_path, *(runs[::-1] if is_reversed else runs))
    change = get_only_row(report.changes, onednn="off")
    expected = (3, "improved") if is_reversed else (1 / 3, "regressed")
    assert (change.speedup, change.change) == (pytest.approx(expected[0]), expected[1])


def test_result_skipped_in_both_runs_is_compared_once(tmp_path):
    report = load_runs(tmp_path, create_results("off"), create_results("off", seconds=3.0))
    assert get_only_row(report.findings, code="regressed").message.startswith("1 of 2 results")


def test_default_failure_applies_to_skipped_setting(tmp_path):
    default, *others = create_results("on")
    crashed = replace(default, timing=None).fail(ErrorCode.CRASH, "SIGSEGV")
    before = [create_result("on", "on"), create_result("off", "off")]
    report = load_runs(tmp_path, before, [crashed, *others])
    assert "is now failed: SIGSEGV" in get_only_row(report.findings, code="no-longer-runs").message


def test_skipped_result_whose_default_is_not_stored_is_unmatched(tmp_path):
    report = load_runs(tmp_path, create_results("off"), create_results("on")[1:])
    assert {"no-longer-runs", "unmatched"} & set(report.findings.code) == {"unmatched"}


@pytest.mark.parametrize("defaults", [("off", "on"), ("on", "off")])
def test_autotune_setups_with_equal_fingerprints_are_equivalent(tmp_path, defaults):
    case, paths = replace(CASE, extras=(("route", "default"),)), []
    for default in defaults:
        effective = {"default": default, "on": "on", "off": "off"}
        results = {
            setting: create_result(setting, effective_value, case=case)
            for setting, effective_value in effective.items()
        }
        results[default] = Result(case, Setup(onednn=default)).fail(
            ErrorCode.UNSUPPORTED, "the same"
        )
        fingerprints = [
            Fingerprint(Setup(onednn=setting).id, {"onednn": effective_value})
            for setting, effective_value in effective.items()
        ]
        paths.append(
            create_synthetic_run(
                tmp_path / default, "autotune", results.values(), fingerprints
            ).path
        )
    report = gemmlab.load(*paths)
    assert "no-longer-runs" not in set(report.findings.code)
    assert sorted(report.changes.onednn) == ["default", "off", "on"]
