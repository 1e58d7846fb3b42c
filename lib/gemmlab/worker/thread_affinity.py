"""Pin a process's threads to CPUs round-robin before a timing loop, and then unpin them.

After a pause the scheduler can leave two spinning threads on one CPU, which made a small oneMKL
matmul 15 times slower than in steady state. Sleeping pool threads keep an arbitrary assignment for
seconds, which made identical processes differ by 30%. Reassigning them in each round converts that
bias to noise, which the confidence interval includes. No thread is pinned during timing.
"""

from __future__ import annotations

import os
import random
from contextlib import contextmanager, suppress
from typing import Iterator

#: With more threads, pinning takes longer than a timing loop, and the assignment matters little.
_MAX_PINNED_THREADS = 64
_STATE_FIELD, _LAST_CPU_FIELD = 0, 36


def _read_thread_stat(thread_id: int) -> list[bytes]:
    with open(f"/proc/self/task/{thread_id}/stat", "rb", buffering=0) as file:
        return file.read(1024).rpartition(b")")[2].split()


def assign_cpus(running: list[int], sleeping: list[int], cpus: list[int]) -> dict[int, int]:
    """Map threads to `cpus` round-robin, which separates the consecutive threads of a pool."""
    indexed_threads = [*enumerate(running), *enumerate(sleeping, random.randrange(len(cpus)))]
    return {thread: cpus[index % len(cpus)] for index, thread in indexed_threads}


@contextmanager
def pin_threads_round_robin() -> Iterator[int]:
    """Pin the threads within the `with` block. A sleeping thread migrates only if it wakes up.

    Yield 0, or the thread count if it exceeds `_MAX_PINNED_THREADS` and no thread is pinned.
    """
    pinned, allowed_cpus, threads = [], set(), []
    with suppress(OSError):  # There is no /proc, or a thread has just exited.
        main_thread, threads = os.getpid(), sorted(map(int, os.listdir("/proc/self/task")))
        allowed_cpus = os.sched_getaffinity(0)
        if len(threads) <= _MAX_PINNED_THREADS:
            # Skip threads whose affinity their library has set.
            unbound = [
                thread_id
                for thread_id in threads
                if thread_id != main_thread and os.sched_getaffinity(thread_id) == allowed_cpus
            ]
            running = [
                thread for thread in unbound if _read_thread_stat(thread)[_STATE_FIELD] == b"R"
            ]
            current_cpu = int(_read_thread_stat(main_thread)[_LAST_CPU_FIELD])
            cpus = sorted(allowed_cpus, key=lambda cpu: (cpu < current_cpu, cpu))
            sleeping = [thread for thread in unbound if thread not in running]
            for thread, cpu in assign_cpus([main_thread, *running], sleeping, cpus).items():
                os.sched_setaffinity(thread, [cpu])
                pinned.append(thread)
    try:
        yield len(threads) if len(threads) > _MAX_PINNED_THREADS else 0
    finally:
        for thread in pinned:
            with suppress(ProcessLookupError):
                os.sched_setaffinity(thread, allowed_cpus)
