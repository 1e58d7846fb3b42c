"""Measure and store the memory bandwidth of a device."""

from typing import Any

from gemmlab.engine.session import Session
from gemmlab.records import Bandwidth
from gemmlab.worker.spec import Setup


def record_bandwidth(session: Session[Any], setup: Setup) -> None:
    """Store the bandwidth of `setup.device`, or a `ProbeFailure` if the probe fails."""
    if bandwidth := session.try_probe(setup, "shared.remote.bandwidth.measure_bandwidth"):
        session.write_metadata(Bandwidth(setup.device, bandwidth))
