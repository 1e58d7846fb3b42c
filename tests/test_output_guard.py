"""Output options replace earlier gemmlab output, and never overwrite any other file."""

import json
import os
import shutil
import stat
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

import pytest

import gemmlab
from conftest import ROOT, build_cli_command, run_gemmlab
from gemmlab.cli import run_command
from gemmlab.errors import InputError

DATA = ROOT / "tests/data"
SHAPES_CSV = "shape,dtype,weight\n8x8@8x8,f32,3\n"
#: Each command lacks only its output path. Those with --junit exit 2 on an invalid argument.
FILE_COMMANDS = {
    "run": ["run", "-p", "dtypes", "f65", "--junit"],
    "doctor": ["doctor", "-p", "dtypes", "f65", "--junit"],
    "compare": ["compare", "missing", "--junit"],
    "export": ["export", "tensor.ipynb", "--out"],
    "shapes": ["shapes", "source.csv", "--out"],
}
OUTPUT_PREFIXES = {"export": "<!DOCTYPE html>", "shapes": SHAPES_CSV, "compare": "<testsuites>"}
parametrize_output_kind = pytest.mark.parametrize("command", OUTPUT_PREFIXES)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(DATA / "tensor.ipynb", tmp_path)
    Path("source.csv").write_text("m,n,k,dtype,weight\n8,8,8,f32,3\n")


@pytest.fixture
def assert_refused(capfd):
    def read_tree():
        return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}

    def check_refusal(*arguments, expected_message):
        tree_before = read_tree()
        capfd.readouterr()
        exit_status = run_command(arguments)
        assert read_tree() == tree_before
        assert exit_status == 2
        assert expected_message in capfd.readouterr().err

    return check_refusal


def write_output(command, path):
    assert run_command([*FILE_COMMANDS[command], str(path)]) == (2 if command == "compare" else 0)


def copy_run():
    return shutil.copytree(DATA / "format-1", Path("run"))


@pytest.mark.parametrize("command", FILE_COMMANDS)
@pytest.mark.parametrize("path", ["params.yaml", "link", "missing/../params.yaml"])
def test_foreign_file_is_refused(assert_refused, command, path):
    Path("params.yaml").write_text("shapes: 8\n")
    Path("link").symlink_to("params.yaml")
    assert_refused(*FILE_COMMANDS[command], path, expected_message="exists and is not")


@pytest.mark.parametrize(
    ("command", "content"),
    [
        ("compare", '<testsuites><testsuite name="pytest"><testcase/></testsuite></testsuites>'),
        (
            "compare",
            '<testsuites><testsuite name="gemmlab"><testcase classname="gemmlab"/></testsuite>'
            '<testsuite name="merged"><testcase classname="other"/></testsuite></testsuites>',
        ),
        ("compare", (DATA / "released-outputs/page.html").read_text()),
        ("export", 'Notes: a page has <body class="gemmlab">.'),
        ("shapes", SHAPES_CSV),
    ],
    ids=["pytest-report", "merged-report", "other-kind", "quoted-marker", "same-format"],
)
def test_similar_file_is_refused(assert_refused, command, content):
    Path("output").write_text(content)
    assert_refused(*FILE_COMMANDS[command], "output", expected_message="exists and is not")


@parametrize_output_kind
@pytest.mark.parametrize("path", [".", "source.csv/output"])
def test_unwritable_path_is_refused(assert_refused, command, path):
    assert_refused(*FILE_COMMANDS[command], path, expected_message="cannot write")


@parametrize_output_kind
def test_earlier_output_is_replaced_through_symlink(command):
    Path("link").symlink_to("target")
    write_output(command, "link")
    Path("target").chmod(0o600)
    first_inode = Path("target").stat().st_ino
    os.link("target", "first")  # Keeps the inode from being reused.
    write_output(command, "link")
    assert Path("link").is_symlink()
    assert Path("target").read_text().startswith(OUTPUT_PREFIXES[command])
    assert Path("target").stat().st_ino != first_inode
    assert stat.S_IMODE(Path("target").stat().st_mode) == 0o600


@pytest.mark.parametrize(
    ("command", "name", "expected_text"),
    [("compare", "junit.xml", "missing is not a run"), ("export", "page.html", "42.5")],
)
def test_output_of_version_0_2_is_replaced(command, name, expected_text):
    shutil.copy(DATA / "released-outputs" / name, name)
    write_output(command, name)
    assert expected_text in Path(name).read_text()


@parametrize_output_kind
def test_empty_temporary_file_is_written(command):
    with tempfile.NamedTemporaryFile("r", dir=".") as file:
        write_output(command, file.name)
        assert file.read().startswith(OUTPUT_PREFIXES[command])


@pytest.mark.worker
@parametrize_output_kind
def test_redirected_stdout_is_appended_to(command):
    Path("log").write_text("earlier\n")
    # Use a temporary symlink, so that a regression cannot replace the system's /dev/stdout.
    Path("stdout").symlink_to("/dev/stdout")
    with Path("log").open("a") as log:
        subprocess.run(
            build_cli_command(*FILE_COMMANDS[command], "stdout"), stdout=log, timeout=600
        )
    text = Path("log").read_text()
    assert text.startswith(f"earlier\n{OUTPUT_PREFIXES[command]}")
    assert text.count(OUTPUT_PREFIXES[command]) == 1
    assert "Page:" not in text


@parametrize_output_kind
def test_character_device_is_not_replaced(command):
    Path("null").symlink_to(os.devnull)
    write_output(command, "null")
    assert Path("null").is_char_device()
    assert sorted(os.listdir()) == ["null", "source.csv", "tensor.ipynb"]


def test_edited_shapes_file_is_refused(assert_refused):
    write_output("shapes", "shapes.csv")
    Path("shapes.csv").write_text(SHAPES_CSV.replace(",3", ",4"))
    assert_refused(*FILE_COMMANDS["shapes"], "shapes.csv", expected_message="unmodified")


def test_input_is_refused_as_output(assert_refused):
    write_output("shapes", "shapes.csv")
    assert_refused("shapes", "shapes.csv", "--out", "./shapes.csv", expected_message="conflicts")
    Path("empty.yaml").touch()
    assert_refused(
        "run", "empty.yaml", "--dry-run", "--junit", "empty.yaml", expected_message="conflicts"
    )


def test_program_is_not_started_if_it_is_the_output(assert_refused):
    Path("train.py").write_text("open('started', 'w')")
    arguments = ["shapes", "--out", "train.py", "--", sys.executable, "train.py"]
    assert_refused(*arguments, expected_message="train.py exists")


@pytest.mark.parametrize("path", ["new", "new/run.json", "new/results.csv", "new/records/x.xml"])
def test_junit_may_not_overlap_output_directory(assert_refused, path):
    assert_refused(*FILE_COMMANDS["run"], path, "--out", "new", expected_message="conflicts")


@pytest.mark.worker
def test_json_and_junit_may_not_share_stdout():
    Path("stdout").symlink_to("/dev/stdout")
    process = run_gemmlab(*FILE_COMMANDS["compare"], "stdout", "--json")
    assert "conflicts with /dev/stdout" in json.loads(process.stdout)["error"]


def test_refused_junit_path_is_reported_in_json(capfd):
    assert run_command([*FILE_COMMANDS["compare"], "source.csv", "--json"]) == 2
    assert "source.csv exists" in json.loads(capfd.readouterr().out)["error"]


@parametrize_output_kind
def test_stored_run_file_names_are_reserved(assert_refused, command):
    copy_run()
    assert_refused(*FILE_COMMANDS[command], "run/run.json", expected_message="exists and is not")
    for name in ("records/model.jsonl", "model.json", "index.html"):
        assert_refused(*FILE_COMMANDS[command], f"run/{name}", expected_message="conflicts")
    write_output(command, "run/output")
    assert Path("run/output").read_text().startswith(OUTPUT_PREFIXES[command])


def test_run_page_is_rebuilt_from_notebook():
    shutil.copy("tensor.ipynb", copy_run() / "matmul.ipynb")
    shutil.copy(DATA / "released-outputs/page.html", "run/matmul.html")
    assert run_command(["export", "run/matmul.ipynb"]) == 0
    assert "gemmlab matmul" in Path("run/matmul.html").read_text()


def test_list_shapes_refuses_foreign_file_before_tracing():
    calls = []
    with pytest.raises(InputError, match=r"source\.csv exists"):
        gemmlab.list_shapes(lambda: calls.append(1), path="source.csv")
    assert not calls


def test_list_shapes_replaces_earlier_output():
    from gemmlab.routes import tf

    for size in (2, 3):
        gemmlab.list_shapes(lambda x: x @ x, tf.TensorSpec((size, size)), path="shapes.csv")
    assert Path("shapes.csv").read_text() == "shape,weight\n3x3@3x3,1\n"


@pytest.mark.parametrize("name", ["index.html", "compare.ipynb", "summary.md", "results.csv"])
def test_foreign_file_in_comparison_directory_is_refused(assert_refused, name):
    gemmlab.compare(copy_run(), out="comparison")
    Path("comparison", name).write_text("mine")
    assert_refused("compare", "run", "--out", "comparison", expected_message=f"{name} exists")


@pytest.mark.worker
def test_comparison_is_repeated_with_junit_in_its_directory():
    arguments = ["compare", copy_run(), "--out", "comparison", "--junit"]
    first = run_gemmlab(*arguments, "comparison/junit.xml")
    assert first.returncode == 0, first.stderr
    assert ElementTree.parse("comparison/junit.xml").find("*").get("errors") == "0"
    Path("stdout").symlink_to("/dev/stdout")
    second = run_gemmlab(*arguments, "stdout")
    assert second.returncode == 0, second.stderr
    assert ElementTree.fromstring(second.stdout).find("*").get("errors") == "0"


def test_submit_checks_comparison_files_before_its_jobs(assert_refused):
    Path("sweep").mkdir()
    Path("sweep/summary.md").write_text("mine")
    assert_refused("submit", "--resume", "--out", "sweep", expected_message="summary.md exists")


@pytest.mark.worker
def test_study_that_joins_run_without_file_list_keeps_foreign_file():
    parameters = {"devices": "cpu", "budget": 0.02, "shapes": 8, "dtypes": "f32", "out": "run"}
    gemmlab.run_study("matmul", backends="numpy", ceilings=False, **parameters)
    info = json.loads(Path("run/run.json").read_text())
    del info["files"]  # As in format 1.
    Path("run/run.json").write_text(json.dumps(info))
    Path("run/tuning.json").write_text("mine")
    with pytest.raises(InputError, match=r"tuning\.json exists"):
        gemmlab.run_study("autotune", **parameters)


def test_init_keeps_edited_marker():
    assert run_command(["init", "project"]) == 0
    Path("project/.gemmlab-folder").write_text("mine")
    assert run_command(["init", "project"]) == 0
    assert Path("project/.gemmlab-folder").read_text() == "mine"


def test_init_refuses_file_as_directory(assert_refused):
    assert_refused("init", "source.csv", expected_message="not a directory")
    Path("params").write_text("mine")
    assert_refused("init", ".", expected_message="Not a directory")


@pytest.mark.worker
def test_junit_failure_has_text():
    process = run_gemmlab("compare", copy_run(), "--floor", "f32=1e9", "--junit", "junit.xml")
    assert process.returncode == 3
    failures = list(ElementTree.parse("junit.xml").iter("failure"))
    assert len(failures) == 2
    for failure in failures:
        assert (failure.text or "").startswith(failure.get("message").strip())
        assert "[below-floor]" in failure.text
