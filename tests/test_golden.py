"""The ids, findings, health and advice of the committed runs, against `tests/golden/`.

After an intended change, run `python tests/test_golden.py` and review the diff.
"""

from dataclasses import replace

import pytest

import gemmlab
from conftest import ROOT

GOLDEN_DIRECTORY = ROOT / "tests/golden"
RUN_DIRECTORIES = [
    *(path.parent for path in sorted(ROOT.glob("tests/data/*/run.json"))),
    *(path.parent for path in sorted(ROOT.glob("results/reference/*/run.json"))),
    ROOT / "results/reference",  # A comparison of machines.
]


def describe_run(directory):
    """Return the golden text for the run, or the runs, in `directory`."""
    run = gemmlab.load(directory)
    lines = [f"health: {run.health}", f"advice: {run.variables}"]
    lines += (f"verdict: {x.run} {x.install} {x.health}: {x.reason}" for x in run.assessments)
    for finding in run.findings.itertuples():
        lines.append(f"\n{finding.severity} {finding.code} {finding.run} {finding.study}".rstrip())
        fields = ("install", "message", "remedy", "shell", "results")
        lines += (f"  {name}: {value}" for name in fields if (value := getattr(finding, name)))
    if len(run.runs) == 1:
        # `replace` computes each id again, where the loaded object has the stored one.
        ids = (f"{x.study} {replace(x.case).id} {replace(x.setup).id}" for x in run.all_results)
        lines += ["\nids:", *dict.fromkeys(ids)]
    return "\n".join(lines).replace(f"{ROOT}/", "") + "\n"


def get_golden_path(directory):
    return GOLDEN_DIRECTORY / f"{directory.name}.txt"


@pytest.mark.parametrize("directory", RUN_DIRECTORIES, ids=lambda path: path.name)
def test_committed_run_matches_its_golden_output(directory):
    assert describe_run(directory) == get_golden_path(directory).read_text(encoding="utf-8")


if __name__ == "__main__":
    GOLDEN_DIRECTORY.mkdir(exist_ok=True)
    for run_directory in RUN_DIRECTORIES:
        get_golden_path(run_directory).write_text(describe_run(run_directory), encoding="utf-8")
