"""Locate the notebooks and parameter files that are distributed with gemmlab."""

import json
from pathlib import Path
from typing import NamedTuple

_PACKAGE_DIRECTORY = Path(__file__).resolve().parent
# In a wheel they are inside the package; in a checkout they are in the repository root.
ROOT = (
    _PACKAGE_DIRECTORY / "files"
    if (_PACKAGE_DIRECTORY / "files").is_dir()
    else _PACKAGE_DIRECTORY.parents[1]
)
NOTEBOOKS = ROOT / "notebooks"
PARAMS = ROOT / "params"
REFERENCE_RUNS = ROOT / "results" / "reference"
#: Marks a directory that `gemmlab init` created.
MARKER_FILE = ".gemmlab-folder"


def find_working_copy() -> Path | None:
    """Return the enclosing `gemmlab init` directory, or None.

    The working directory must be that directory, or its `notebooks` or `params` subdirectory.
    """
    cwd = Path.cwd()
    directories = [cwd, cwd.parent] if cwd.name in (NOTEBOOKS.name, PARAMS.name) else [cwd]
    return next(
        (directory for directory in directories if (directory / MARKER_FILE).is_file()), None
    )


def find_notebook(name: str) -> Path:
    """Return the path of the user's copy of notebook `name`, or else of the packaged one."""
    path = (find_working_copy() or ROOT) / NOTEBOOKS.name / f"{name}.ipynb"
    return path if path.exists() else NOTEBOOKS / path.name


def list_params_directories(subdirectory: str = "") -> list[Path]:
    """Return the search path for named parameter files, with the user's copy first."""
    return [root / PARAMS.name / subdirectory for root in (find_working_copy(), ROOT) if root]


class NotebookCell(NamedTuple):
    is_code: bool
    source: str
    tags: list[str]


def read_notebook_cells(name: str) -> list[NotebookCell]:
    """Return the cells of the packaged notebook `name`.

    The JSON is parsed directly because importing nbformat takes seconds in each kernel.
    """
    return [
        NotebookCell(
            cell["cell_type"] == "code", "".join(cell["source"]), cell["metadata"].get("tags", [])
        )
        for cell in json.loads((NOTEBOOKS / f"{name}.ipynb").read_bytes())["cells"]
    ]
