"""Run the explore notebook in JupyterLab under Chromium, and time its Measure button.

Usage: exploring.py [DIRECTORY] uses DIRECTORY as the working directory, and saves a screenshot.
"""

import shutil
import sys
import tempfile
import time
from pathlib import Path

import psutil
from playwright.sync_api import Page

from gemmlab import package_data

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from jupyterlab_driver import JupyterLab, launch_jupyterlab

SHAPES = ["200", "640", "96x2000x48", "16x8x256@256x32", "1024"]


def time_measure_button(page: Page, shape: str, run_number: int) -> float:
    """Click Measure for `shape`, and return the seconds until run `run_number` is displayed."""
    page.fill(".gemmlab-shapes input", shape)
    start = time.perf_counter()
    page.click("button:has-text('Measure')")
    page.wait_for_selector(f".gemmlab-form code:has-text('/{run_number}-f32-')")
    return time.perf_counter() - start


def benchmark_notebook(lab: JupyterLab, work_directory: Path) -> None:
    """Print the latency for each shape, and the number of processes left after kernel shutdown."""
    page = lab.page
    lab.open("explore.ipynb")
    lab.execute_command("notebook:run-all-cells")
    first_seconds = time_measure_button(page, "384", 1)
    print(f"The first measurement, which imports TensorFlow: {first_seconds:.2f} s")
    for run_number, shape in enumerate(SHAPES, 2):
        seconds = time_measure_button(page, shape, run_number)
        print(f"Measure {shape} on a warm worker: {seconds:.2f} s")
    page.select_option(".gemmlab-runs select", index=list(range(len(SHAPES))))
    page.wait_for_selector("img[alt*='for 2 shapes']")
    page.screenshot(path=work_directory / "explore.png")

    child_processes = lab.server.children(recursive=True)
    lab.execute_command("notebook:shutdown-kernel")
    remaining_processes = [
        process
        for process in psutil.wait_procs(child_processes, 20)[1]
        if process.status() != psutil.STATUS_ZOMBIE
    ]
    print(f"Of {len(child_processes)} processes, {len(remaining_processes)} outlived the kernel")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path([*sys.argv, temporary_directory][1])
        shutil.copy(package_data.NOTEBOOKS / "explore.ipynb", directory)
        with launch_jupyterlab(directory, height=2600) as lab_session:
            benchmark_notebook(lab_session, directory)
