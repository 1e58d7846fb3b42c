"""Runs of earlier releases open and resume. Never regenerate their directories in `tests/data`."""

import json
import shutil
import subprocess
import sys
from dataclasses import asdict

import pandas as pd
import pytest

import gemmlab
from conftest import ROOT, run_gemmlab
from gemmlab.engine.machine import describe_machine
from gemmlab.errors import InputError

RUN_WITH_SECRETS = ROOT / "tests/data/format-2-secrets"
PARAMETER_FILE = RUN_WITH_SECRETS / "parameters.yaml"
#: Release 0.2.0 stored these in clear text, and the others as hashes with a fixed salt.
CLEAR_SECRETS = ("clear3in4line", "clear7in8envs")
HASHED_SECRETS = ("hashed1in2line", "hashed5in6envs")


@pytest.fixture(autouse=True)
def python_for_the_stored_command(monkeypatch):
    monkeypatch.setenv("TEST_PYTHON", sys.executable)


def copy_run_to_this_machine(source, target):
    shutil.copytree(source, target)
    info = json.loads((target / "run.json").read_text())
    info.update(machine=asdict(describe_machine()), installs={})
    (target / "run.json").write_text(json.dumps(info))
    return target


def assert_no_secret(text):
    assert not [secret for secret in (*CLEAR_SECRETS, "gemmlab-secret-") if secret in text]


def test_run_with_cleartext_secrets_loads_complete_and_masked():
    run, expected = gemmlab.load(RUN_WITH_SECRETS), pd.read_csv(RUN_WITH_SECRETS / "results.csv")
    assert run.complete and len(run.comparisons) == 2
    assert run.results.setup_id.tolist() == expected.setup_id.tolist()
    assert run.results.seconds.tolist() == pytest.approx(expected.seconds.tolist())
    assert_no_secret(run.results.to_csv() + run._repr_html_() + str(run.runs[0].info))
    assert_no_secret(str([result.setup for result in run.all_results]))


@pytest.mark.worker
def test_run_with_cleartext_secrets_matches_new_run(tmp_path):
    gemmlab.run_study("matmul", params=PARAMETER_FILE, out=tmp_path)
    runs = gemmlab.load(RUN_WITH_SECRETS, tmp_path)
    assert len(runs.run_comparison.pairs) == 4 and runs.run_comparison.cross_run_axes == {
        "matmul": []
    }


@pytest.mark.worker
def test_run_with_cleartext_secrets_resumes(tmp_path):
    directory = copy_run_to_this_machine(RUN_WITH_SECRETS, tmp_path / "run")
    journal = directory / "records/matmul.jsonl"
    lines = journal.read_text().splitlines(keepends=True)
    journal.write_text("".join(line for line in lines if '"a": [16, 16]' not in line))
    expected_seconds = gemmlab.load(directory).results.seconds.tolist()
    for _ in range(2):
        run = gemmlab.run_study("matmul", params=PARAMETER_FILE, out=directory, resume=True)
        assert run.complete and run.results.status.tolist() == ["ok"] * 4
        assert run.results.seconds.tolist()[:2] == expected_seconds
        assert (run.results.setup_id.nunique(), len(run.comparisons)) == (2, 2)


@pytest.mark.parametrize("secret", [*CLEAR_SECRETS, *HASHED_SECRETS])
def test_resume_detects_changed_secret(tmp_path, secret):
    directory = copy_run_to_this_machine(RUN_WITH_SECRETS, tmp_path / "run")
    changed = tmp_path / "changed.yaml"
    changed.write_text(PARAMETER_FILE.read_text().replace(secret, "other9secret9"))
    with pytest.raises(InputError, match="parameters changed"):
        gemmlab.run_study("matmul", params=changed, out=directory, resume=True)


@pytest.mark.worker
def test_keep_run_removes_cleartext_secrets_and_derived_ids(tmp_path):
    command = [sys.executable, ROOT / "tools/keep_run.py", RUN_WITH_SECRETS, tmp_path]
    subprocess.run(command, check=True)
    assert_no_secret("".join(x.read_text() for x in tmp_path.rglob("*") if x.is_file()))
    run = gemmlab.load(tmp_path)
    assert run.complete and len(run.comparisons) == 2
    assert set(run.results.setup_id).isdisjoint(gemmlab.load(RUN_WITH_SECRETS).results.setup_id)


@pytest.mark.worker
def test_format_1_quick_run_resumes_with_same_command(tmp_path):
    directory = copy_run_to_this_machine(ROOT / "tests/data/format-1-quick", tmp_path / "run")
    expected_seconds = gemmlab.load(directory).results.seconds.dropna().tolist()
    command = ("run", "quick", "--out", directory, "--resume")
    environment = {"CUDA_VISIBLE_DEVICES": ""}  # It was measured without a GPU.
    refused = run_gemmlab(*command, "-p", "budget", "0.5", env=environment)
    assert refused.returncode == 2 and "(budget)" in refused.stderr
    resumed = run_gemmlab(*command, env=environment)
    assert resumed.returncode == 0, resumed.stderr
    assert gemmlab.load(directory).results.seconds.dropna().tolist() == expected_seconds
