"""Report the environment that a worker inherits, and how the install's startup code changes it."""

from __future__ import annotations

import os
import re
import sys
import time
import tracemalloc
from functools import lru_cache
from typing import Any, Iterable

from . import host

#: Matches by prefix, so that variables unknown to gemmlab are tested too.
_PERFORMANCE_VARIABLE_PATTERN = re.compile(
    r"(ONEDNN|DNNL|MKLDNN|ZENDNN|ITEX|TENSORFLOW|TF|XLA|EIGEN|CUBLAS|CUBLASLT|CUDNN"
    r"|OMP|GOMP|KMP|TBB|MKL|OPENBLAS|GOTO|GOTOBLAS|BLIS|FLEXIBLAS|ARMPL|VECLIB|NPY"
    r"|MALLOC|TCMALLOC|MIMALLOC|JE|GLIBC|LD|ASAN|COVERAGE)_\w+"
    r"|PYTHON(PATH|HOME|MALLOC\w*|TRACEMALLOC|DEVMODE|PERFSUPPORT|WARNINGS)"
    r"|FLEXIBLAS|CUDA_LAUNCH_BLOCKING|NVIDIA_TF32_OVERRIDE"
)
#: Unrelated variables with the same prefixes, such as Terraform's, and two that gemmlab sets.
_EXCLUDED_VARIABLE_PATTERN = re.compile(
    r"TF_(VAR|CLI|CLOUD|LOG|PLUGIN|REGISTRY|WORKSPACE|DATA_DIR|IN_AUTOMATION|INPUT|BUILD|CONFIG)"
    r"(_\w+)?|\w+_(ROOT|HOME|DIR|VERSION)|LD_RUN_PATH"
    r"|TF_CPP_MIN_LOG_LEVEL|OPENBLAS_THREAD_TIMEOUT"
)


def filter_performance_variables(names: Iterable[str]) -> list[str]:
    """Return the non-secret `names` that may affect a library, its threads or its allocator."""
    matching_names = (
        name
        for name in names
        if _PERFORMANCE_VARIABLE_PATTERN.fullmatch(name)
        and not _EXCLUDED_VARIABLE_PATTERN.fullmatch(name)
    )
    return sorted({name for name in matching_names if not host.SECRET_NAME_PATTERN.search(name)})


@lru_cache(maxsize=None)
def get_inherited_variables() -> dict[str, str]:
    """Return the performance variables, cached because libraries set more when they load."""
    return {name: os.environ[name] for name in filter_performance_variables(os.environ)}


def _measure_background_cpu_usage(seconds: float) -> float:
    """Sleep for `seconds`, and return the mean number of CPUs that other threads used."""
    cpu_start = time.process_time()
    time.sleep(seconds)
    return (time.process_time() - cpu_start) / seconds


@lru_cache(maxsize=None)
def has_busy_thread() -> bool:
    """Return whether a thread uses CPU time for longer than a BLAS spins.

    The value is cached, because no background thread survives a fork.
    """
    return all(_measure_background_cpu_usage(seconds) > 0.1 for seconds in (0.02, 0.4, 0.2))


def _list_variables_set_by_python() -> list[str]:
    initial_entries = host.read_text("/proc/self/environ").split("\0")
    return [
        name
        for name, value in get_inherited_variables().items()
        if any(initial_entries) and f"{name}={value}" not in initial_entries
    ]


def _list_tracers() -> list[str]:
    tracer_pid = re.search(r"TracerPid:\s*([1-9]\d*)", host.read_text("/proc/self/status"))
    indicators = {
        "a trace function (sys.settrace)": sys.gettrace(),
        "a profiler (sys.setprofile)": sys.getprofile(),
        "tracemalloc": tracemalloc.is_tracing(),
        "Python's development mode": sys.flags.dev_mode,
        "valgrind": host.list_loaded_libraries("^vgpreload"),
        (tracer_pid and host.read_text(f"/proc/{tracer_pid[1]}/comm")) or "a debugger": tracer_pid,
    }
    return [name for name, indicator in indicators.items() if indicator]


def describe() -> dict[str, Any]:
    """Return the effective environment's metadata. Call it after the library's first operation."""
    startup_modules = (sys.modules.get(name) for name in ("sitecustomize", "usercustomize"))
    bound_cpus = (
        os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else host.get_initial_affinity()
    )
    return {
        "inherited": get_inherited_variables(),
        "set_by_python": _list_variables_set_by_python(),
        "startup_files": list(
            filter(None, (getattr(module, "__file__", "") for module in startup_modules))
        ),
        "tracers": _list_tracers(),
        "busy_thread": has_busy_thread(),
        "bound_cpus": len(bound_cpus),
        "preloaded": [
            os.path.basename(path)
            for name in re.findall(r"[^\s:]+", os.environ.get("LD_PRELOAD", ""))
            for path in host.list_loaded_libraries(
                re.escape(os.path.basename(name).split(".so")[0])
            )
        ],
        "openmp": bool(host.list_loaded_libraries(r"^lib[gi]?omp")),
    }
