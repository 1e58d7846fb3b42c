"""Estimate a matmul's runtime from smaller sizes, so that a very slow case cannot stall a run."""

from __future__ import annotations

import math
from functools import lru_cache

from .backends import Backend
from .matmul import MatmulOperation
from .spec import Case, Shape, UnsupportedError
from .timing import Timer

#: Even a naive C loop does this many multiply-adds in well under a second.
_MAX_UNCHECKED_MULTIPLY_ADDS = 1 << 25
#: In a trial of this duration, the fixed overhead of a call is negligible.
_MIN_TRIAL_SECONDS = 0.01
#: On a busy CPU any call can take that long, so also require growth: each size has 8x the work.
_MIN_GROWTH, _MAX_TRIAL_SECONDS = 4, 0.2
#: This slowdown relative to f32 indicates a fallback loop, whose throughput small sizes show.
_FALLBACK_SLOWDOWN = 25.0
_MAX_FALLBACK_CALL_SECONDS = 0.5
_TRIAL_SIZES = (128, 256, 512, 1024, 2048, 4096)


class RuntimeEstimator:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._get_trial_seconds = lru_cache(maxsize=None)(self._time_square_matmul)

    def _time_square_matmul(self, dtype: str, mode: str, size: int) -> float:
        case = Case(Shape.from_sizes(size, size, size), dtype, mode)
        bind = MatmulOperation().create_binder(self._backend, case)
        call = bind(
            *(
                self._backend.to_device(operand, dtype)
                for operand in MatmulOperation().generate_operands(case)
            )
        )
        timer = Timer([call], self._backend.synchronize)
        return min(timer.measure_call_time(1) for _ in range(3))

    def estimate_seconds(
        self, dtype: str, mode: str, multiply_adds: int, acceptable_seconds: float
    ) -> float:
        """Extrapolate from growing trials; stop once reliable or within `acceptable_seconds`."""
        trial_seconds = math.inf
        for size in _TRIAL_SIZES:
            previous_seconds, trial_seconds = (
                trial_seconds,
                self._get_trial_seconds(dtype, mode, size),
            )
            estimated_seconds = trial_seconds * multiply_adds / size**3
            has_grown = trial_seconds >= max(_MIN_TRIAL_SECONDS, _MIN_GROWTH * previous_seconds)
            if (
                estimated_seconds <= acceptable_seconds
                or has_grown
                or trial_seconds >= _MAX_TRIAL_SECONDS
            ):
                break
        return estimated_seconds

    def reject_slow_case(self, case: Case, max_call_seconds: float, is_timed: bool) -> None:
        """Raise `UnsupportedError` above `max_call_seconds`, or for a slow timed CPU fallback."""
        multiply_adds = case.shape.multiply_adds
        if multiply_adds <= _MAX_UNCHECKED_MULTIPLY_ADDS:
            return
        mode = "xla" if case.mode == "xla" else "eager"  # Graphs run the eager kernels.
        acceptable_seconds = (
            min(max_call_seconds, _MAX_FALLBACK_CALL_SECONDS) if is_timed else max_call_seconds
        )
        estimated_seconds = self.estimate_seconds(
            case.dtype, mode, multiply_adds, acceptable_seconds
        )
        message_prefix = (
            f"one call would take about {estimated_seconds:.3g} s, judged from smaller sizes"
        )
        if estimated_seconds > max_call_seconds:
            raise UnsupportedError(f"{message_prefix}; raise `timeout` to measure it", "too-slow")
        # A GPU has no fallback loops, and on many GPUs native f64 has 1/64 of the f32 throughput.
        if (
            is_timed
            and not self._backend.setup.on_gpu
            and estimated_seconds > _MAX_FALLBACK_CALL_SECONDS
        ):
            slowdown = estimated_seconds / self.estimate_seconds("f32", mode, multiply_adds, 0.0)
            if slowdown > _FALLBACK_SLOWDOWN:
                raise UnsupportedError(
                    f"{message_prefix}: {slowdown:.0f} times as long as in f32", "too-slow"
                )
