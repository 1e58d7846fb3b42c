"""The timing loop that all measurements use."""

from __future__ import annotations

import gc
import resource
import time
from itertools import cycle, islice
from typing import Any, Callable, Sequence

Call = Callable[[], Any]
#: System noise does not make a short call take this long.
_LONG_CALL_SECONDS = 0.1
#: glibc maps new pages for about the first dozen large outputs, and only then reuses memory.
_MAX_ALLOCATOR_WARM_UP_CALLS = 20
#: Page faults barely affect longer calls. This many faults per second cost at least 1%.
_MAX_WARM_UP_CALL_SECONDS, _MIN_PAGE_FAULT_RATE = 0.05, 1e4


def _noop(*_: Any) -> None:
    pass


def _count_page_faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


class Timer:
    """Times loops of calls, cycling through `copies` of one call that use different memory.

    `validate` receives the last output of each loop, outside the timed interval.
    """

    def __init__(
        self, copies: Sequence[Call], synchronize: Call, validate: Callable[[Any], None] = _noop
    ) -> None:
        self._call_cycle = cycle(copies)
        self._synchronize, self._validate = synchronize, validate
        self._total_call_count = 0
        #: The CPU time of all threads during the last timing loop.
        self.cpu_seconds = 0.0
        #: Whether the last timing loop had page faults that may not occur in steady state.
        self.is_allocator_warming_up = False

    def measure_call_time(
        self, call_count: int, before: Call = _noop, after: Call = _noop
    ) -> float:
        """Return the mean seconds per call. `before` and `after` can record device events."""
        return self._run_timing_loop(call_count, self._validate, before, after)

    def warm_up(self, call_count: int) -> None:
        """Make untimed calls without validation, which would evict the operands from the cache."""
        self._run_timing_loop(call_count, _noop, _noop, _noop)

    def _run_timing_loop(
        self, call_count: int, validate: Callable[[Any], None], before: Call, after: Call
    ) -> float:
        *leading_calls, last_call = islice(self._call_cycle, call_count)
        synchronize, clock = self._synchronize, time.perf_counter
        page_faults, cpu_start = _count_page_faults(), time.process_time()
        gc.disable()
        try:
            synchronize()
            before()
            start = clock()
            for call in leading_calls:
                call()
            output = last_call()
            after()
            synchronize()
            seconds = clock() - start
            page_faults, self.cpu_seconds = (
                _count_page_faults() - page_faults,
                time.process_time() - cpu_start,
            )
            validate(output)
            start = clock()
            del output  # Freeing an output is part of the cost of a call.
            release_seconds = clock() - start
        finally:
            gc.enable()
        seconds += release_seconds
        self.cpu_seconds += release_seconds
        self.is_allocator_warming_up = (
            self._total_call_count < _MAX_ALLOCATOR_WARM_UP_CALLS
            and seconds < _MAX_WARM_UP_CALL_SECONDS * call_count
            and page_faults > _MIN_PAGE_FAULT_RATE * seconds
        )
        self._total_call_count += call_count
        return seconds / call_count

    def warm_up_allocator(self) -> float:
        """Repeat the call while `is_allocator_warming_up`, and return the elapsed seconds."""
        seconds = 0.0
        while self.is_allocator_warming_up:
            seconds += self.measure_call_time(1)
        return seconds

    def calibrate_call_time(self, target_seconds: float) -> float:
        """Estimate the seconds per call, from timing loops that grow to about `target_seconds`."""
        call_count = 1
        while True:
            call_seconds = self.measure_call_time(call_count)
            if call_seconds > _LONG_CALL_SECONDS:
                return call_seconds
            if call_count * call_seconds >= target_seconds / 2:
                # The first calls are often slow, which would make the timing loops too short.
                call_seconds = min(call_seconds, self.measure_call_time(call_count))
                if call_count * call_seconds >= target_seconds / 2:
                    return call_seconds
            call_count *= 4
