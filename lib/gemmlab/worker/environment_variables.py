"""The environment variables that apply a setup's settings, and those stored with a run."""

from __future__ import annotations

import os
import re

from .backends.registry import BACKENDS, get_stored_backend_info
from .host import SECRET_NAME_PATTERN
from .spec import Setup

# Each TensorFlow build reads one of these two variables and ignores the other.
_ONEDNN_OFF = {"TF_ENABLE_ONEDNN_OPTS": "0", "TF_DISABLE_MKL": "1"}
_ONEDNN = {
    "on": {"TF_ENABLE_ONEDNN_OPTS": "1", "TF_DISABLE_MKL": "0"},
    "off": _ONEDNN_OFF,
    # With oneDNN off, Eigen still calls oneDNN for each tile unless this is set too.
    "eigen": {**_ONEDNN_OFF, "TENSORFLOW_USE_CUSTOM_CONTRACTION_KERNEL": "0"},
}
#: The recorded variables of OpenMP and the GPU driver, which belong to no single backend.
_RUNTIME_VARIABLE_PATTERN = r"(OMP|GOMP|KMP)_\w+|NVIDIA_TF32_OVERRIDE|CUDA_VISIBLE_DEVICES"
#: The axes of a setup that are applied through the environment.
ENVIRONMENT_AXES = ("onednn", "threads", "isa", "env")


def get_axis_variables(setup: Setup, axis: str) -> dict[str, str | None]:
    """Return the environment variables that apply the value of `setup` on `axis`."""
    if axis == "env":
        return dict(setup.variables)
    value: str = getattr(setup, axis)
    if value in ("", "default"):
        return {}
    if axis == "onednn":
        return dict(_ONEDNN[value])
    if axis == "threads":
        return dict.fromkeys(get_stored_backend_info(setup.backend).thread_variables, value)
    # Older oneDNN releases read only the second name.
    return dict.fromkeys(("ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA"), value.upper())


def get_environment_variables(setup: Setup) -> dict[str, str | None]:
    """Return all variables to set when Python starts for `setup`. None unsets a variable."""
    return {
        name: value
        for axis in ENVIRONMENT_AXES
        for name, value in get_axis_variables(setup, axis).items()
    }


def is_recorded_variable(name: str) -> bool:
    """Return whether the variable `name` affects any backend, and is therefore stored."""
    backend_patterns = filter(None, (info.recorded_variable_pattern for info in BACKENDS.values()))
    return bool(re.fullmatch("|".join([_RUNTIME_VARIABLE_PATTERN, *backend_patterns]), name))


def get_recorded_environment() -> dict[str, str]:
    """Return the environment variables that are stored with a run, excluding secrets."""
    return {
        name: value
        for name, value in sorted(os.environ.items())
        if is_recorded_variable(name) and not SECRET_NAME_PATTERN.search(name)
    }
