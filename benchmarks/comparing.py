"""Measure the time and memory of `gemmlab compare` on 200 and on 2,000 generated runs.

Usage: comparing.py [RUN_COUNT [DIRECTORY]] measures one run count; DIRECTORY keeps the report.
"""

import json
import resource
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from gemmlab.engine.machine import describe_machine
from gemmlab.params.schema import Params
from gemmlab.records import Comparison, Diagnostics, Machine, Result, Status
from gemmlab.stats.intervals import estimate_time
from gemmlab.stats.ratios import Estimate
from gemmlab.store.journal import append_records
from gemmlab.store.run_directory import RunDirectory
from gemmlab.store.runs import read_info
from gemmlab.worker.spec import Case, Setup, Shape
from shared import time_command

SHAPES = [Shape.from_sizes(n, n, n) for n in (round(16 * 1.25**step) for step in range(25))]
CASES = [
    Case(shape, dtype, mode)
    for shape in SHAPES
    for dtype in ("f16", "bf16", "f32", "f64", "c64")
    for mode in ("eager", "graph")
]
ONEDNN_OFF, ONEDNN_ON = Setup(onednn="off"), Setup(onednn="on")
SAMPLE_COUNT = 40
DISTINCT_RUN_COUNT = 200
#: Prints the peak RSS of the command and of its kernel. They run concurrently, so the peaks add.
PEAK_MEMORY_SCRIPT = """
import json, resource, sys
from gemmlab.cli import run_command
status = run_command(sys.argv[1:])
kinds = (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
print(json.dumps([resource.getrusage(kind).ru_maxrss for kind in kinds]))
sys.exit(bool(status))
"""


def write_run(path: Path, node_index: int, machine: Machine, noise: list[float]) -> None:
    """Write a synthetic run to `path`. One node in 40 is slow, and one in 25 rounds differently."""
    rng, is_slow, has_different_output = (
        np.random.default_rng(node_index),
        node_index % 40 == 17,
        node_index % 25 == 9,
    )
    run_directory, records, interval = RunDirectory(path), [], estimate_time(noise)
    parameters = {"matmul": Params(onednn="off,on")}
    run_directory.register_studies(parameters, replace(machine, host=path.name), resume=False)
    node_slowdown = np.exp(rng.normal(0, 0.02)) * (1.5 if is_slow else 1)
    for case in CASES:
        pair = []
        for setup, rate in ((ONEDNN_OFF, 6e10), (ONEDNN_ON, 9e10)):
            seconds = node_slowdown * np.exp(rng.normal(0, 0.06)) * (5e-5 + case.flops / rate)
            diagnostics = {
                **{"kernel": "MatMul", "ran_on": "CPU:0", "output_dtype": case.dtype, "note": ""},
                **{"rel_error": 2e-7, "first_call": 3 * seconds, "implementation": "gemm_api"},
                "digest": f"{case.id}{has_different_output and case.dtype == 'f32':04d}",
            }
            samples, timing = (
                [seconds * factor for factor in noise],
                Estimate(*(seconds * factor for factor in interval)),
            )
            pair.append(
                Result(
                    case,
                    setup,
                    Status.OK,
                    "",
                    Diagnostics.from_dict(diagnostics),
                    samples,
                    8,
                    timing,
                )
            )
        records += [Comparison("onednn", pair[1], pair[0], Estimate(1.5, 1.4, 1.6)), *pair]
    with run_directory.open_journal("matmul") as journal:
        append_records(journal, records)
    run_directory.mark_finished("matmul")


def clone_run(source: Path, path: Path) -> None:
    """Create a run at `path` that links to the records of `source` under another host name.

    It costs as much to compare as a distinct run, and needs no records to be generated.
    """
    info = read_info(source)
    info["machine"]["host"] = path.name
    path.mkdir()
    (path / "run.json").write_text(json.dumps(info))
    (path / "records").symlink_to(source / "records")


def get_child_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def benchmark_compare(run_count: int, work_directory: Path) -> tuple[float, float]:
    """Compare `run_count` synthetic runs. Print and return the wall time and the peak GiB."""
    machine, noise = describe_machine(), list(np.linspace(0.98, 1.02, SAMPLE_COUNT))
    paths = [work_directory / "runs" / f"node{node_index:04d}" for node_index in range(run_count)]
    for node_index, path in enumerate(paths):
        if node_index < DISTINCT_RUN_COUNT and not path.exists():
            write_run(path, node_index, machine, noise)
        elif not path.exists():
            clone_run(paths[node_index % DISTINCT_RUN_COUNT], path)
    initial_cpu_seconds = get_child_cpu_seconds()
    seconds, output = time_command(
        "-c",
        PEAK_MEMORY_SCRIPT,
        "compare",
        work_directory / "runs",
        "--out",
        work_directory / "out",
    )
    peak_gib = sum(json.loads(output.splitlines()[-1])) / 2**20
    print(
        f"{run_count:,} runs of {2 * len(CASES)} results: {seconds:.1f} s "
        f"({get_child_cpu_seconds() - initial_cpu_seconds:.1f} s of CPU), {peak_gib:.2f} GiB, "
        f"a page of {(work_directory / 'out/index.html').stat().st_size / 1e6:.1f} MB"
    )
    return seconds, peak_gib


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        if sys.argv[1:]:
            benchmark_compare(int(sys.argv[1]), Path([*sys.argv, temporary_directory][2]))
        else:
            small_fleet_cost, large_fleet_cost = (
                benchmark_compare(count, Path(temporary_directory)) for count in (200, 2000)
            )
            time_ratio, memory_ratio = (
                large / small
                for small, large in zip(small_fleet_cost, large_fleet_cost, strict=True)
            )
            print(f"Ten times the runs: {time_ratio:.1f}x the time, {memory_ratio:.1f}x the memory")
