"""Helpers shared by the tests of several studies."""

from importlib.metadata import distributions

import papermill
import pytest

import gemmlab
from conftest import ROOT
from gemmlab.render.sections import render_study_section

needs_tensorflow_2_22 = pytest.mark.skipif(
    not any(x.version.startswith("2.22.") for x in distributions(name="tensorflow")),
    reason="pins what TensorFlow 2.22 does",
)


def run_notebook(study, out, **parameters):
    """Execute the notebook of `study` with papermill; return the run and its HTML outputs."""
    source, executed = ROOT / "notebooks" / f"{study}.ipynb", out / f"{study}.ipynb"
    notebook = papermill.execute_notebook(
        source, executed, {"out": str(out), **parameters}, progress_bar=False
    )
    outputs = (output for cell in notebook.cells for output in cell.get("outputs", []))
    return gemmlab.load(out), "".join(x.get("data", {}).get("text/html", "") for x in outputs)


def assert_broken_install_is_reported(study, healthy_run, out, **parameters):
    """Check the report, alone and combined with `healthy_run`, and that the name is escaped."""
    broken_run = gemmlab.run_study(study, out=out, installs={"<b>gone": "false"}, **parameters)
    assert set(broken_run.results.status) == {"failed"}
    assert set(broken_run.findings.code) == {"broken-install"}
    assert ">failed<" in render_study_section(study, broken_run).markup
    combined_markup = render_study_section(study, gemmlab.load(healthy_run.path, out)).markup
    assert "&lt;b&gt;gone" in combined_markup
    assert "<b>gone" not in combined_markup
