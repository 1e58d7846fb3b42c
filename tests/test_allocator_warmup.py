"""A process's first calls cause page faults, and must be excluded from its samples."""

import mmap
from types import SimpleNamespace

import pytest

from gemmlab.worker import timing
from gemmlab.worker.handlers import Handlers
from gemmlab.worker.spec import Setup

PAGES = 256


def count_sample_calls(monkeypatch, faulting_calls, call_seconds):
    """Return the number of calls made for one sample, with real page faults and a fake clock."""
    calls = []
    clock = SimpleNamespace(perf_counter=lambda: len(calls) * call_seconds, process_time=float)
    monkeypatch.setattr(timing, "time", clock)

    def call():
        calls.append(None)
        if len(calls) <= faulting_calls:
            with mmap.mmap(-1, PAGES * mmap.PAGESIZE) as buffer:
                buffer[:: mmap.PAGESIZE] = bytes(PAGES)

    handlers = Handlers(Setup(backend="numpy"), False)
    handlers._timers["case"] = timing.Timer([call], lambda: None)
    handlers._validators["case"] = SimpleNamespace(drain_report=dict)
    handlers.sample("case", calls=1, warm_up=0)
    return len(calls)


@pytest.mark.parametrize(
    ("faulting_calls", "call_seconds", "expected_calls"),
    [(0, 0.01, 1), (8, 0.01, 9), (1000, 0.01, 21), (8, 0.06, 1)],
)
def test_sample_waits_for_allocator_warmup_up_to_limit(
    monkeypatch, faulting_calls, call_seconds, expected_calls
):
    assert count_sample_calls(monkeypatch, faulting_calls, call_seconds) == expected_calls
