"""Memory limits, CPU quotas and load, read from a simulated /proc and /sys."""

import os
from pathlib import Path

import psutil
import pytest

from gemmlab.commands.bench import Bench
from gemmlab.engine.machine import LoadMeter, get_memory_limits
from gemmlab.engine.pool import close_workers
from gemmlab.worker import host

# The memory of idle workers would count as gemmlab's.
pytestmark = pytest.mark.fresh_workers
MIB = 1 << 20


@pytest.fixture
def write_system_files(tmp_path, monkeypatch):
    def redirect_path(*parts):
        path = Path(*parts)
        is_simulated = path.is_relative_to("/sys/fs/cgroup") or path in written_paths
        return tmp_path / path.relative_to("/") if is_simulated else path

    def write_files(files):
        for name, content in files.items():
            written_paths.add(Path(name))
            redirect_path(name).parent.mkdir(parents=True, exist_ok=True)
            redirect_path(name).write_text(str(content))
        monkeypatch.setattr(host, "Path", redirect_path)

    written_paths = set()
    return write_files


def describe_cgroups(membership, files):
    return {"/proc/self/cgroup": membership} | {
        f"/sys/fs/cgroup/{name}": content for name, content in files.items()
    }


@pytest.mark.parametrize(
    ("membership", "files", "expected_mib"),
    [
        ("0::/job", {"job/memory.max": "max", "job/memory.high": 100 * MIB}, 100),
        ("0::/job", {"job/memory.max": 100 * MIB, "job/memory.current": 120 * MIB}, 0),
        (
            "0::/job/step",
            {
                "job/step/memory.max": 100 * MIB,
                "job/memory.max": 200 * MIB,
                "job/memory.current": 190 * MIB,
                "job/memory.stat": f"active_file {10 * MIB}\ninactive_file {20 * MIB}",
            },
            40,
        ),
        (
            "4:memory:/job",
            {
                "memory/memory.limit_in_bytes": 2**63 - 4096,
                "memory/job/memory.limit_in_bytes": 100 * MIB,
                "memory/job/memory.usage_in_bytes": 90 * MIB,
                "memory/job/memory.stat": f"inactive_file 0\ntotal_inactive_file {30 * MIB}",
            },
            40,
        ),
    ],
    ids=["high", "exhausted", "parent-usage", "v1-usage"],
)
def test_usable_memory_follows_cgroup(write_system_files, membership, files, expected_mib):
    close_workers()
    write_system_files(describe_cgroups(membership, files))
    assert get_memory_limits(None).host_bytes == pytest.approx(0.85 * expected_mib * MIB, abs=1)


@pytest.mark.worker
def test_usable_memory_excludes_running_workers_from_usage(tmp_path, write_system_files):
    files = {"memory.max": 1000 * MIB, "memory.current": 900 * MIB}
    try:
        Bench({"out": tmp_path / "runs"}).measure(backends="numpy", shapes=8, budget=0.02)
        write_system_files(describe_cgroups("0::/", files))
        with_workers = get_memory_limits(None).host_bytes
    finally:
        close_workers()
    assert with_workers > get_memory_limits(None).host_bytes + MIB


@pytest.mark.parametrize(
    ("controllers", "mount"), [("cpuacct,cpu", "cpu,cpuacct"), ("cpu,cpuacct", "cpuacct,cpu")]
)
def test_cpu_quota_ignores_controller_order(write_system_files, controllers, mount):
    files = {f"{mount}/job/cpu.cfs_quota_us": 50, f"{mount}/job/cpu.cfs_period_us": 100}
    write_system_files(describe_cgroups(f"3:{controllers}:/job", files))
    assert host.read_cpu_quota() == 0.5


def test_load_meter_skips_offline_cpus(tmp_path, monkeypatch, write_system_files):
    def write_cpu_seconds(seconds_by_cpu):
        ticks = {cpu: seconds * os.sysconf("SC_CLK_TCK") for cpu, seconds in seconds_by_cpu.items()}
        lines = (f"cpu{cpu} {count}{' 0' * 9}" for cpu, count in {"": 0, **ticks}.items())
        write_system_files({"/proc/stat": "\n".join(lines)})

    write_cpu_seconds({0: 0, 2: 0, 3: 0})
    with monkeypatch.context() as patch:
        patch.setattr(psutil, "PROCFS_PATH", str(tmp_path / "proc"))
        patch.setattr(host, "get_initial_affinity", lambda: [2])
        meter = LoadMeter()
        write_cpu_seconds({0: 0, 2: 1000, 3: 5000})
        assert meter.read(worker_seconds=400).others_cpu_seconds == pytest.approx(600, rel=0.01)
