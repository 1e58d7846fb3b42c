"""Simulates a BLAS data race: every 25th large `numpy.matmul` has half of its rows zeroed."""

import itertools

import numpy

_original_matmul, _call_counter = numpy.matmul, itertools.count(1)


def _corrupt_matmul(a, b, *args, **kwargs):
    output = _original_matmul(a, b, *args, **kwargs)
    if getattr(output, "size", 0) >= 100_000 and next(_call_counter) % 25 == 0:
        output[: len(output) // 2] = 0
    return output


numpy.matmul = _corrupt_matmul
