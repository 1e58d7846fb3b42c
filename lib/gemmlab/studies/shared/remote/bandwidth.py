"""Measure memory bandwidth, the roofline's second limit besides arithmetic throughput."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from ....worker import host
from ....worker.backends import Backend
from ....worker.spec import Case, Shape
from ....worker.timing import Timer

_CACHE_SIZE_MULTIPLE = 6
_REPEATS = 7


def measure_bandwidth(backend: Backend) -> float:
    """Return the best bytes per second of several passes over arrays much larger than the cache."""
    element_count = _CACHE_SIZE_MULTIPLE * backend.hardware.get_cache_bytes() // 4
    if backend.setup.on_gpu:
        a, b = (backend.to_device(np.full(element_count, x, np.float32), "f32") for x in (1.5, 2.5))
        timer = Timer(
            [backend.bind_addition(Case(Shape.from_sizes(1, 1, 1), "f32"))(a, b)],
            backend.synchronize,
        )
        return 3 * 4 * element_count / min(timer.measure_call_time(10) for _ in range(_REPEATS))
    thread_count = max(1, int(host.get_cpu_limit()))
    with ThreadPoolExecutor(thread_count) as pool:
        # The threads fill the arrays, which spreads the pages over the memory controllers.
        parts = list(
            pool.map(
                lambda x: np.full(element_count // thread_count, x, np.int32), [1] * thread_count
            )
        )
        timer = Timer([lambda: list(pool.map(np.max, parts))], backend.synchronize)
        return 4 * element_count / min(timer.measure_call_time(1) for _ in range(_REPEATS))
