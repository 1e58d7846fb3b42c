"""Secrets are passed to the worker and written to no file, and other text is not redacted."""

import json
import re
import shlex
import shutil
import subprocess
import sys

import pytest

import gemmlab
from conftest import ROOT, SHORT_RUN_PARAMETERS, run_gemmlab, to_cli_options
from faulty_installs import build_faulty_numpy_command
from gemmlab.commands.bench import Bench
from gemmlab.commands.cluster.request import SubmissionRequest
from gemmlab.engine.pool import close_workers
from gemmlab.errors import InputError

pytestmark = pytest.mark.fresh_workers

SECRET, OTHER_SECRET = "hunter2-in-envs", "tr0ub4dor-in-a-line"
NUMPY_PARAMETERS = {**SHORT_RUN_PARAMETERS, "backends": "numpy", "dtypes": "f32", "shapes": 8}


def find_leaking_files(directory):
    files = [path for path in directory.rglob("*") if path.is_file()]
    assert files
    return [
        file
        for file in files
        if any(secret.encode() in file.read_bytes() for secret in (SECRET, OTHER_SECRET))
    ]


@pytest.mark.worker
def test_secrets_are_passed_only_to_worker(tmp_path):
    received_path = tmp_path / "seen"
    python = shlex.quote(sys.executable)
    installs = [
        f"export DB_PASSWORD={OTHER_SECRET}; "
        f"echo $HF_TOKEN $DB_PASSWORD > {received_path}; {python}",
        f"echo $HF_TOKEN --token {OTHER_SECRET}; false",
    ]
    envs = {"hub": {"HF_TOKEN": SECRET, "TOKENIZERS_PARALLELISM": "false"}}
    (tmp_path / "p.yaml").write_text(
        json.dumps({**NUMPY_PARAMETERS, "installs": installs, "envs": envs})
    )
    process = run_gemmlab("run", "p.yaml", "--out", "run", cwd=tmp_path)
    assert received_path.read_text().split() == [SECRET, OTHER_SECRET]
    assert (tmp_path / "run/index.html").exists(), process.stderr
    assert not find_leaking_files(tmp_path / "run")
    assert not [
        secret for secret in (SECRET, OTHER_SECRET) if secret in process.stdout + process.stderr
    ]
    assert "TOKENIZERS_PARALLELISM=false" in (tmp_path / "run/matmul.html").read_text()


@pytest.mark.worker
def test_resume_detects_changed_secret(tmp_path):
    parameters = {**NUMPY_PARAMETERS, "out": tmp_path, "resume": True}
    for _ in range(2):
        assert gemmlab.run_study("matmul", envs={"a": {"API_KEY": SECRET}}, **parameters).complete
    assert not find_leaking_files(tmp_path)
    with pytest.raises(InputError, match="envs"):
        gemmlab.run_study("matmul", envs={"a": {"API_KEY": OTHER_SECRET}}, **parameters)


@pytest.mark.parametrize("envs", ["HF_TOKEN={}", "a: HF_TOKEN={}", "a: {{HF_TOKEN={}}}"])
def test_error_message_omits_secret(envs):
    with pytest.raises(InputError, match="HF_TOKEN") as error:
        gemmlab.run_study("matmul", envs=envs.format(SECRET))
    assert SECRET not in str(error.value)


def test_dotenv_file_as_parameters_is_not_quoted_in_error(tmp_path):
    (tmp_path / ".env").write_text(f"HF_TOKEN={SECRET}\nDB_PASSWORD={OTHER_SECRET}\n")
    with pytest.raises(InputError, match="HF_TOKEN") as error:
        gemmlab.run_study("matmul", params=tmp_path / ".env")
    assert not [secret for secret in (SECRET, OTHER_SECRET) if secret in str(error.value)]


def test_submission_request_contains_no_secret():
    submission_request = SubmissionRequest(
        None, [("envs", {"a": {"API_KEY": SECRET}})], "n1", {}, "1"
    )
    assert SECRET not in json.dumps(submission_request.build_run_request())


@pytest.mark.parametrize("placeholder", ["gemmlab-secret-0123456789ab", "<hidden in env a>"])
def test_placeholder_without_secret_is_rejected(tmp_path, placeholder):
    envs = {"a": {"API_KEY": placeholder}}
    with pytest.raises(InputError, match="original parameters"):
        gemmlab.run_study("matmul", out=tmp_path, envs=envs, **NUMPY_PARAMETERS)


@pytest.mark.worker
def test_keep_run_removes_secrets_from_format_1_run(tmp_path):
    old_run = shutil.copytree(ROOT / "tests/data/format-1", tmp_path / "old")
    info = json.loads((old_run / "run.json").read_text())
    for parameters in info["parameters"].values():
        parameters["envs"]["hub"] = {"HF_TOKEN": SECRET}
        parameters["installs"]["far"] = f"login --token {OTHER_SECRET} && python"
    (old_run / "run.json").write_text(json.dumps(info))
    for journal in old_run.glob("records/*.jsonl"):
        journal.write_text(re.sub('"message": ?"', rf"\g<0>{SECRET} ", journal.read_text()))
    command = [sys.executable, ROOT / "tools/keep_run.py", old_run, tmp_path / "kept"]
    subprocess.run(command, check=True)
    assert find_leaking_files(old_run) and not find_leaking_files(tmp_path / "kept")


def read_all_files(directory):
    paths = [path for path in directory.rglob("*") if path.is_file()]
    assert paths
    return "\n".join(path.read_text(errors="replace") for path in paths)


def run_and_collect_output(directory, *arguments, env=None):
    """Run `gemmlab run`, and return the completed process and all text that it printed or wrote."""
    outputs = ("--out", "out/run", "--json", "--junit", "out/junit.xml")
    (directory / "out").mkdir()
    result = run_gemmlab("run", *arguments, *outputs, cwd=directory, env=env)
    return result, result.stdout + result.stderr + read_all_files(directory / "out")


@pytest.mark.worker
def test_no_form_of_secret_in_envs_or_installs_is_stored(tmp_path):
    commands = [f"true login fakeKKKK{index}111leak && {sys.executable}" for index in (1, 2)]
    result, output = run_and_collect_output(
        tmp_path,
        *(ROOT / "tests/data/secrets.yaml", "-p", "installs", json.dumps(commands)),
        env={"MKL_SITE_CODE": "fakeLLLL2222leak"},
    )
    assert result.returncode == 0, result.stderr
    assert not set(re.findall(r"([A-Z]{4}\d{4})(?:hidden|leak)", output))
    assert "OMP_NUM_THREADS=1" in output and sys.executable in output
    assert gemmlab.load(tmp_path / "out/run").results.status.tolist() == ["ok", "ok"]


@pytest.mark.worker
def test_token_in_model_error_is_redacted_in_all_outputs(tmp_path):
    (tmp_path / "models.py").write_text(
        "import os\n"
        "def build_and_leak_token():\n"
        "    os.environ['LOADED_LATER'] = 'fakeNNNN' + '4444leak'\n"
        "    values = os.environ['HF_TOKEN'] + ' ' + os.environ['LOADED_LATER']\n"
        "    raise RuntimeError('cannot fetch weights with ' + values)\n"
    )
    _, output = run_and_collect_output(
        tmp_path,
        *to_cli_options(studies="model", model="models.py:build_and_leak_token", devices="cpu"),
        *to_cli_options(onednn="default", threads="default", ceilings=False),
        env={"HF_TOKEN": "fakeMMMM3333leak"},
    )
    assert not set(re.findall(r"[A-Z]{4}\d{4}leak", output))
    assert "cannot fetch weights with $HF_TOKEN $LOADED_LATER" in output


@pytest.mark.worker
def test_secret_loaded_by_launch_command_is_redacted(tmp_path):
    (tmp_path / "variables.sh").write_text("export SITE_LOGIN=fakeOOOO5555leak")
    (tmp_path / "numpy.py").write_text("import os; raise OSError(os.environ['SITE_LOGIN'])")
    command = f"source {tmp_path}/variables.sh && PYTHONPATH={tmp_path} {sys.executable}"
    run = gemmlab.run_study(
        "matmul", out=tmp_path / "run", installs={"a": command}, **NUMPY_PARAMETERS
    )
    assert run.results.reason[0] == "OSError: $SITE_LOGIN"
    assert run.parameters["installs"] == {"a": command}


@pytest.mark.worker
def test_ordinary_values_of_variables_stay_in_worker_data(tmp_path, monkeypatch):
    expected = (
        gemmlab.run_study("matmul", out=tmp_path / "first", **NUMPY_PARAMETERS)
        .runs[0]
        .info["installs"]
    )
    metadata = expected["default"]["numpy"]
    values = ["1", "true", "float32", *(metadata[x] for x in ("version", "executable", "library"))]
    for index, value in enumerate(values):
        monkeypatch.setenv(f"API_KEY_{index}", value)
    envs = {"a": {f"SETTING_{x}": y for x, y in enumerate([*values, metadata["blas"].split()[0]])}}
    run = gemmlab.run_study("matmul", out=tmp_path / "second", envs=envs, **NUMPY_PARAMETERS)
    assert run.runs[0].info["installs"] == expected
    assert (run.results.status[0], run.results.output_dtype[0]) == ("ok", "float32")


@pytest.mark.worker
def test_runs_with_one_secret_have_equal_ids_and_different_hashes(tmp_path):
    command = f"true --token {OTHER_SECRET} && {sys.executable}"
    parameters = {**NUMPY_PARAMETERS, "envs": {"a": {"API_KEY": SECRET}}, "installs": [command]}
    script = "import gemmlab, json, sys; gemmlab.run_study('matmul', **json.loads(sys.argv[1]))"
    hashes = []
    for name in ("first", "second"):
        arguments = json.dumps({**parameters, "out": str(tmp_path / name)})
        subprocess.run([sys.executable, "-c", script, arguments], check=True)
        hashes.append(set(re.findall("[0-9a-f]{12,}", (tmp_path / name / "run.json").read_text())))
    assert hashes[0] and hashes[0].isdisjoint(hashes[1])
    runs = gemmlab.load(tmp_path / "first", tmp_path / "second")
    assert runs.results.setup_id.nunique() == 1 and len(runs.run_comparison.pairs) == 1


@pytest.mark.worker
def test_resume_detects_changed_command_or_inherited_value(tmp_path, monkeypatch):
    def resume(secret):
        installs = {"a": f"true {secret} && {sys.executable}"}
        return gemmlab.run_study(
            "matmul", out=tmp_path, resume=True, installs=installs, **NUMPY_PARAMETERS
        )

    monkeypatch.setenv("MKL_SITE_CODE", OTHER_SECRET)
    assert resume(SECRET).complete and resume(SECRET).complete and not find_leaking_files(tmp_path)
    with pytest.raises(InputError, match="installs"):
        resume(f"{SECRET}2")
    monkeypatch.setenv("MKL_SITE_CODE", f"{OTHER_SECRET}2")
    with pytest.raises(InputError, match="MKL_SITE_CODE"):
        resume(SECRET)


@pytest.mark.worker
def test_running_worker_is_not_reused_for_different_secret(tmp_path):
    installs = {"a": f"echo $API_KEY >> {tmp_path}/values; {sys.executable}"}
    bench = Bench({**NUMPY_PARAMETERS, "out": tmp_path / "runs", "installs": installs})
    for secret in (SECRET, SECRET, OTHER_SECRET):
        bench.measure(envs={"a": {"API_KEY": secret}})
    close_workers()
    assert (tmp_path / "values").read_text().split() == [SECRET, OTHER_SECRET]


@pytest.mark.worker
def test_recommendation_does_not_overwrite_redacted_variable(tmp_path):
    installs = {"a": build_faulty_numpy_command("mm(a, b) + ('OMP_DYNAMIC' not in os.environ)")}
    envs = {"plain": {}, "fixed": {"OMP_DYNAMIC": "false", "API_KEY": SECRET}}
    run = gemmlab.run_study(
        "matmul", out=tmp_path, installs=installs, envs=envs, **NUMPY_PARAMETERS
    )
    (shell_commands,) = set(run.findings.shell) - {""}
    script = f"API_KEY=mine\n{shell_commands}\necho $API_KEY $OMP_DYNAMIC"
    assert subprocess.check_output(["sh", "-c", script], text=True) == "mine false\n"
    assert "API_KEY" in shell_commands


@pytest.mark.parametrize(
    "text",
    [
        "envs: {}",
        "envs: {{a: {}}}",
        "envs: {{a: [{}]}}",
        "envs: {{a: {{DB_LOGIN: abc,{}}}}}",
        "envs: {{a: {{{}}}}}",
        "installs:\n- fetch -H 'Login: {}' && python",
        "installs:\n- [login, {}]",
        "{}",
    ],
)
def test_syntax_error_omits_unnamed_secret(tmp_path, text):
    (tmp_path / "parameters.yaml").write_text(text.format(SECRET))
    with pytest.raises(InputError) as error:
        gemmlab.run_study("matmul", params=tmp_path / "parameters.yaml")
    assert SECRET not in str(error.value)
