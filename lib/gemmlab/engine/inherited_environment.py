"""List the environment variables that an install inherits, and build setups without them."""

import os
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import PurePath

from gemmlab import formatting
from gemmlab.engine.pool import WorkerPool
from gemmlab.engine.worker_client import WorkerError
from gemmlab.worker.effective_environment import filter_performance_variables
from gemmlab.worker.spec import Setup

#: Unsetting these would change which libraries load, and so measure a different install.
_SEARCH_PATHS = ("PYTHONPATH", "PYTHONHOME", "LD_LIBRARY_PATH")


def to_numpy_setup(setup: Setup) -> Setup:
    """Return a setup for NumPy on the CPU, with the install and environment of `setup`."""
    return Setup(setup.install, "numpy", "cpu", "", "default", "", setup.env, setup.variables)


def unset_variables(setup: Setup, names: Collection[str]) -> Setup:
    """Return `setup` with an environment that only unsets `names`, or unchanged if it is empty."""
    unset = tuple((name, None) for name in sorted(names))
    env = f"without {formatting.join_names(sorted(names))}"
    return replace(setup, env=env, variables=unset) if names else setup


def can_start(pool: WorkerPool, setup: Setup) -> bool:
    try:
        return bool(pool.describe(setup))
    except WorkerError:
        return False


def list_candidate_variables(pool: WorkerPool, setup: Setup) -> list[str]:
    """Return the names of the inherited variables that are worth unsetting as an experiment."""
    with suppress(WorkerError):
        metadata = pool.describe(setup)
        directories = map(PurePath, metadata["inherited"].get("PYTHONPATH", "").split(os.pathsep))
        startup_directories = {PurePath(x).parent for x in metadata["startup_files"]} & set(
            directories
        )
        names = [x for x in metadata["inherited"] if x not in _SEARCH_PATHS]
        # A shell cannot unset what startup code sets, but unsetting PYTHONPATH disables that code.
        shell_variables = [x for x in names if x not in metadata["set_by_python"]]
        return [*shell_variables, "PYTHONPATH"] if startup_directories else names
    with suppress(WorkerError):
        return list(pool.describe(to_numpy_setup(setup))["inherited"])
    # The install's Python does not start, so no worker can report its environment.
    return filter_performance_variables(
        [*os.environ, *re.findall(r"\b(\w+)=", pool.installs[setup.install])]
    )


def find_minimal_subset(
    names: Sequence[str], is_sufficient: Callable[[list[str]], bool]
) -> list[str]:
    """Return a minimal subset of `names` that satisfies `is_sufficient`, as all of `names` must.

    This is Junker's QuickXplain: about 2 log n tests for each returned name.
    """

    def search(included: list[str], remaining: list[str], has_grown: bool) -> list[str]:
        if has_grown and is_sufficient(included):
            return []
        if len(remaining) <= 1:
            return remaining
        first_half, second_half = remaining[: len(remaining) // 2], remaining[len(remaining) // 2 :]
        required_from_second = search(included + first_half, second_half, True)
        return (
            search(included + required_from_second, first_half, bool(required_from_second))
            + required_from_second
        )

    return search([], list(names), False)


def list_removable_variables(pool: WorkerPool, setup: Setup, names: Sequence[str]) -> list[str]:
    """Return `names` without the variables that `setup` requires in order to start."""

    def can_start_with(kept: list[str]) -> bool:
        return can_start(pool, unset_variables(setup, set(names) - set(kept)))

    required = (
        []
        if can_start_with([]) or not can_start(pool, setup)
        else find_minimal_subset(names, can_start_with)
    )
    return [name for name in names if name not in required]
