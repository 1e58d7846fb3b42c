"""Measure the timing variation between identical processes, which `stats/intervals.py` models."""

import platform
import sys

import numpy as np
from scipy.stats import trim_mean

from shared import run_matmul_study

SIZES, IMPORT_COUNT, FORK_COUNT = [16, 64, 1024], 5, 4
#: gemmlab disables address space randomization for its workers, and `setarch` enables it again.
LAUNCH_COMMANDS = {"fixed": "", "random": f"setarch {platform.machine()} {sys.executable}"}


def format_standard_deviation(values: np.ndarray) -> str:
    return f"{100 * np.std(values, ddof=1):.2f}%"


if __name__ == "__main__":
    for address_mode, launch_command in LAUNCH_COMMANDS.items():
        installs = {str(index): launch_command for index in range(IMPORT_COUNT)}
        run, _ = run_matmul_study(shapes=SIZES, installs=installs, budget=4)
        for size in SIZES:
            samples = [row.samples for row in run.timed_results if row.case.shape.n == size]
            log_times = np.log([x[: min(map(len, samples))] for x in samples])
            log_times -= log_times.mean(axis=0)
            fork_means = np.array(
                [trim_mean(log_times[:, x::FORK_COUNT], 0.2, axis=1) for x in range(FORK_COUNT)]
            )
            import_means = fork_means.mean(axis=0)
            print(
                f"{address_mode} addresses, {size}-square: imports differ by "
                f"{format_standard_deviation(import_means)}, "
                f"forks by {format_standard_deviation(fork_means - import_means)}"
            )
