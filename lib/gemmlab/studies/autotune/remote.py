"""Probe the process configuration that a tuning table depends on."""

from __future__ import annotations

from typing import Any

from ... import routes
from ...worker.backends import Backend


def get_fingerprint(backend: Backend) -> dict[str, Any]:
    """Return the process configuration for which a tuning table from this process is valid."""
    return routes.get_fingerprint()


# The user's process sees the GPUs even when it multiplies on the CPU.
get_fingerprint.lists_gpus = True  # type: ignore[attr-defined]
