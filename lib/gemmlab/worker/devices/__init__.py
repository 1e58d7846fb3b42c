"""The hardware that a setup runs on. Each GPU vendor's module exports its class as `DEVICE`."""

from __future__ import annotations

import importlib
import os
from contextlib import contextmanager
from typing import Any, Iterator

from .. import host
from ..spec import UnsupportedError

_VENDORS = ("nvidia",)
#: Used if no driver reports the cache size. Most GPUs have less.
_DEFAULT_GPU_CACHE_BYTES = 64 << 20


class Device:
    """The base class of devices, which represents the CPU."""

    def describe(self) -> dict[str, Any]:
        return {}

    def get_cache_bytes(self) -> int:
        return host.get_cache_bytes()


class Gpu(Device):
    """A GPU of any vendor, with the metadata that a library reports."""

    def __init__(self, name: str, free_bytes: int) -> None:
        #: `free_bytes` is 0 if the library does not report it.
        self.metadata: dict[str, Any] = {"name": name, "free_bytes": free_bytes}

    def describe(self) -> dict[str, Any]:
        return {"gpu": self.metadata}

    def get_cache_bytes(self) -> int:
        return int(self.metadata.get("l2_bytes", _DEFAULT_GPU_CACHE_BYTES))

    def require_tf32(self) -> None:
        """Raise if the GPU is known to lack TF32. Otherwise a matmul's error shows its use."""


def find_gpu(index: int, name: str, free_bytes: int) -> Gpu:
    """Return the GPU that a library has opened, with metadata from its vendor's driver if any."""
    vendors = (
        importlib.import_module(f".{module_name}", __name__).DEVICE for module_name in _VENDORS
    )
    candidates = (vendor.find(index, name, free_bytes) for vendor in vendors)
    return next(filter(None, candidates), Gpu(name, free_bytes))


def create_missing_gpu_error(library: str, index: int, gpu_count: int) -> UnsupportedError:
    if gpu_count == 0:
        return UnsupportedError(f"{library} sees no GPU", "no-gpu")
    return UnsupportedError(f"{library} sees {gpu_count} GPU(s), so there is no gpu:{index}")


@contextmanager
def hide_gpus() -> Iterator[None]:
    """Hide GPUs from CUDA and ROCm, whose initialization takes seconds on a large node."""
    name = "CUDA_VISIBLE_DEVICES"
    saved_variables = {name: os.environ[name]} if name in os.environ else {}
    os.environ[name] = ""
    try:
        yield
    finally:
        del os.environ[name]
        os.environ.update(saved_variables)
