"""Warm up a GPU until its clock reaches the steady state for a matmul."""

import time
from collections.abc import Callable, Sequence

from gemmlab.engine import nvml
from gemmlab.engine.sampler import Sampler

#: NVIDIA's advice for GEMM: clocks stabilize after about this long under load.
GPU_WARM_UP_SECONDS = 3.0
#: At its power cap, a GPU's clock depends on its recent load. So each sample starts with an untimed
#: lead-in, followed by a timing loop long enough to average over the clock's oscillation.
LEAD_IN_SECONDS, CAPPED_LOOP_SECONDS = 0.3, 0.1


def warm_up_gpu(samplers: Sequence[Sampler], read_gpu: Callable[[], nvml.Reading | None]) -> None:
    """Run `samplers`, which share one GPU, and extend their loops if it reaches its power cap.

    Every sampler runs, since any of them may be the one that reaches the cap.
    """
    with nvml.Monitor(read_gpu) as monitor:
        for sampler in samplers:
            deadline = time.monotonic() + GPU_WARM_UP_SECONDS / len(samplers)
            while sampler.is_active and time.monotonic() < deadline:
                sampler.run_timing_loop()
    if nvml.POWER_CAP in nvml.summarize_readings(monitor.readings).get("throttled", ()):
        for sampler in samplers:
            sampler.extend_timing_loop(LEAD_IN_SECONDS, CAPPED_LOOP_SECONDS)
