"""The paths in a run or comparison directory that a single-file output must not overwrite."""

from collections.abc import Iterator
from pathlib import Path

from gemmlab.store.comparison import OUTCOME_FILE, PAGES
from gemmlab.store.run_directory import TABLES
from gemmlab.studies import STUDIES


def list_reserved_paths(path: Path, output_directory: Path | None = None) -> Iterator[Path]:
    """Yield gemmlab's paths in `output_directory`, and in each stored run that contains `path`."""
    directories = [
        parent
        for parent in path.resolve().parents
        if (parent / OUTCOME_FILE).is_file()
        or ((parent / "run.json").is_file() and (parent / "records").is_dir())
    ]
    if output_directory:
        directories.append(output_directory)
    for directory in directories:
        yield from (directory / name for name in _list_reserved_names())


def _list_reserved_names() -> Iterator[str]:
    from gemmlab.studies.study import get_study

    yield from ("run.json", "records", OUTCOME_FILE, *TABLES, *PAGES)
    # Any study may be added to the run later.
    for study in STUDIES:
        yield from (f"{study}.ipynb", f"{study}.html", *get_study(study).files)
