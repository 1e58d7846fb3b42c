"""Detect a library's floating-point behaviour from dot products with known exact results."""

from __future__ import annotations

from itertools import permutations, takewhile
from typing import Any, Callable, Dict, List, Sequence, Tuple

import numpy as np

from ....worker.backends import Backend
from ....worker.dtypes import DTYPES
from ....worker.operands import get_min_exponent, get_significand_bits
from ....worker.spec import Case, Shape
from .exact import get_storage_dtype

#: Index along k -> the two factors at that index. All other terms are zero.
Terms = Dict[int, Tuple[float, float]]
DotProductFunction = Callable[[Sequence[Terms]], List[float]]

#: Large enough to select the regular kernel instead of one for tiny matmuls.
_MATRIX_SIZE = 128
#: Fractions of a ULP to add to 1 or -1. The rounded results, in ULPs, identify the rounding mode.
_ULP_FRACTIONS = (0.25, 0.75, -0.75, 0.5, 1.5)
_ROUNDING_MODES = {
    (0, 1, -1, 0, 2): "to nearest",
    (0, 1, -1, 1, 2): "to nearest, ties away",
    (0, 0, 0, 0, 1): "toward zero",
    (1, 1, 0, 1, 2): "upward",
    (0, 0, -1, 0, 1): "downward",
}


def _count_leading_true(outcomes: Sequence[bool]) -> int:
    return len(list(takewhile(bool, outcomes)))


def measure_input_bits(compute_dots: DotProductFunction, dtype: str) -> int:
    """Return how many significand bits of its inputs the multiplier uses.

    (1 + 2**-j) * 1 is exact only if the multiplier reads bit j.
    """
    values = [1 + 2.0**-j for j in range(1, get_significand_bits(get_storage_dtype(dtype)))]
    outputs = (
        compute_dots([{0: (value, 1.0)} for value in values]),
        compute_dots([{0: (1.0, value)} for value in values]),
    )
    return 1 + _count_leading_true(
        [value == left == right for value, left, right in zip(values, *outputs)]
    )


def measure_accumulator_bits(compute_dots: DotProductFunction, dtype: str) -> int:
    """Return the significand width of the accumulator.

    big + small - big equals small only if the accumulator can represent big + small. The order
    of summation is unknown, so the three terms are tried in every order.
    """
    small_exponent, max_bits = -14, 44 if dtype == "f16" else 70  # Within the range of two factors.

    def factorize_power(exponent: int, sign: float = 1.0) -> tuple[float, float]:
        return sign * 2.0 ** (exponent // 2), 2.0 ** (exponent - exponent // 2)

    def count_retained_bits(indices: Sequence[int]) -> int:
        sums = [
            dict(
                zip(
                    indices,
                    (
                        factorize_power(small_exponent + j),
                        factorize_power(small_exponent),
                        factorize_power(small_exponent + j, -1),
                    ),
                )
            )
            for j in range(1, max_bits + 1)
        ]
        return _count_leading_true([total == 2.0**small_exponent for total in compute_dots(sums)])

    return 1 + min(map(count_retained_bits, permutations(range(3))))


def uses_fma(compute_dots: DotProductFunction, bits: int) -> bool:
    """Return whether products are accumulated unrounded (fused multiply-add).

    x*x - round(x*x) is nonzero only with FMA, and only if both terms are in the same
    accumulation chain, so they are tried at several distances along k.
    """
    step = 2.0 ** -(bits // 2 + 1)
    square, rounded = (1 + step, 1 + step), (-1 - 2 * step, 1.0)
    orders = ((square, rounded), (rounded, square))
    return step * step in compute_dots(
        [
            {0: first, 2**log_distance: second}
            for log_distance in range(7)
            for first, second in orders
        ]
    )


def detect_rounding_mode(compute_dots: DotProductFunction, dtype: str) -> str:
    ulp = 2 * DTYPES[get_storage_dtype(dtype)].roundoff
    bases = [1.0 if fraction > 0 else -1.0 for fraction in _ULP_FRACTIONS]
    sums = compute_dots(
        [
            {0: (base, 1.0), 1: (fraction * ulp, 1.0)}
            for base, fraction in zip(bases, _ULP_FRACTIONS)
        ]
    )
    steps: Any = tuple((total - base) / ulp for total, base in zip(sums, bases))
    return _ROUNDING_MODES.get(steps, "irregular")


def detect_subnormal_handling(compute_dots: DotProductFunction, dtype: str) -> dict[str, str]:
    """Return whether subnormal inputs and outputs are kept or flushed to zero."""
    min_normal = 2.0 ** get_min_exponent(dtype)
    input_probe, output_probe = compute_dots([{0: (min_normal / 4, 64.0)}, {0: (min_normal, 0.25)}])
    return {
        "subnormal_inputs": "kept" if input_probe == 16 * min_normal else "flushed",
        "subnormal_outputs": "kept" if output_probe == min_normal / 4 else "flushed",
    }


def describe_arithmetic(compute_dots: DotProductFunction, dtype: str) -> dict[str, Any]:
    """Run every arithmetic test with `compute_dots`, and return the detected properties."""
    input_bit_count, accumulator_bit_count = (
        measure_input_bits(compute_dots, dtype),
        measure_accumulator_bits(compute_dots, dtype),
    )
    # If the accumulator can represent a full product, FMA makes no difference.
    product_rounding = (
        "exact"
        if accumulator_bit_count >= 2 * input_bit_count
        else "fused"
        if uses_fma(compute_dots, input_bit_count)
        else "rounded"
    )
    properties = {
        "input_bits": input_bit_count,
        "accumulator_bits": accumulator_bit_count,
        "products": product_rounding,
    }
    return {
        **properties,
        "rounding": detect_rounding_mode(compute_dots, dtype),
        **detect_subnormal_handling(compute_dots, dtype),
    }


def probe_arithmetic(backend: Backend, dtype: str, mode: str) -> dict[str, Any]:
    """Return the arithmetic properties of the matmul of `backend` for `dtype` and `mode`."""
    bind = backend.bind_matmul(
        Case(Shape.from_sizes(_MATRIX_SIZE, _MATRIX_SIZE, _MATRIX_SIZE), dtype, mode)
    )

    def compute_dots(sums: Sequence[Terms]) -> list[float]:
        """Compute each of `sums` as one diagonal element of an actual matmul."""
        a, b = np.zeros((2, _MATRIX_SIZE, _MATRIX_SIZE), DTYPES[dtype].numpy_dtype)
        for index, terms in enumerate(sums):
            for k_index, factors in terms.items():
                a[index, k_index], b[k_index, index] = factors
        with np.errstate(all="ignore"):  # Elements off the diagonal may overflow.
            output = backend.to_host(
                bind(backend.to_device(a, dtype), backend.to_device(b, dtype))()
            )[0]
        return [float(x) for x in output.diagonal()[: len(sums)]]

    return describe_arithmetic(compute_dots, dtype)
