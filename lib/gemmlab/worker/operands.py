"""Generate operands from a seed, bitwise identical in every install and NumPy version.

NumPy guarantees a stable stream only for raw PCG64 output, and libm differs between machines.
Values are therefore drawn from a table that is built only with correctly rounded arithmetic.
"""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any, Callable

import numpy as np

from .dtypes import DTYPES

Array = Any

TABLE_SIZE = 1 << 16
_CHUNK_SIZE = 1 << 16
_INTEGER_RANGE_SIGMAS = 3


def generate_random_indices(count: int, *key: int) -> Array:
    """Return `count` random integers below `TABLE_SIZE`, seeded with `key`."""
    raw = np.random.PCG64(list(key)).random_raw(-(-count // 4))
    return raw.astype("<u8", copy=False).view("<u2")[:count]


def generate_uniform_samples(stream: int) -> Array:
    """Return `TABLE_SIZE // 2` uniform samples in (0, 1), seeded with `stream`."""
    raw = np.random.PCG64([stream]).random_raw(TABLE_SIZE // 2)
    return ((raw >> np.uint64(12)).astype(np.float64) + 0.5) * 2.0**-52


def _build_normal_table(dtype: str) -> Array:
    # The sum of twelve uniform samples has unit variance and is approximately normal.
    half = sum(generate_uniform_samples(stream) for stream in range(12)) - 6.0
    half = np.where(np.abs(half) < 2.0**-13, 2.0**-13, half)  # Avoids subnormals, even in f16.
    return np.concatenate([half, -half])


def _build_uniform_table(dtype: str) -> Array:
    return np.maximum(
        np.concatenate([generate_uniform_samples(12), generate_uniform_samples(13)]), 2.0**-13
    )


def _build_wide_range_table(dtype: str) -> Array:
    exponent_count = (
        12 if dtype == "f16" else 40
    )  # With more, f16 values and f32 products underflow.
    half = np.ldexp(
        1.0 + generate_uniform_samples(14),
        -(np.arange(TABLE_SIZE // 2) % exponent_count).astype("i4"),
    )
    return np.concatenate([half, -half])


def get_subnormal_exponent(dtype: str) -> int:
    """Return a power-of-two exponent that scales 1 to a subnormal: about 1e-40 in f32."""
    return get_min_exponent(dtype) - (3 if get_significand_bits(dtype) < 24 else 7)


def _build_subnormal_table(dtype: str) -> Array:
    return round_to_dtype(
        np.ldexp(_build_normal_table(dtype), get_subnormal_exponent(dtype)), dtype
    )


#: Distribution name -> function that builds a float64 table of `TABLE_SIZE` values for a dtype.
TABLE_BUILDERS: dict[str, Callable[[str], Array]] = {
    "normal": _build_normal_table,
    "uniform": _build_uniform_table,
    "wide": _build_wide_range_table,
    "subnormal": _build_subnormal_table,
}


def get_significand_bits(dtype: str) -> int:
    return -round(math.log2(DTYPES[dtype].roundoff))


def get_min_exponent(dtype: str) -> int:
    """Return the base-2 exponent of the smallest normal number of `dtype`."""
    return int(np.finfo(DTYPES[dtype].numpy_dtype).minexp)


def compute_ulp_exponents(values: Array, dtype: str) -> Array:
    """Return the base-2 exponent of the ULP of each of `values` in `dtype`."""
    min_exponent = get_min_exponent(dtype) + 1
    exponents = np.where(values == 0, min_exponent, np.frexp(values)[1])
    return np.maximum(exponents, min_exponent) - get_significand_bits(dtype)


def round_to_dtype(values: Array, dtype: str) -> Array:
    """Round real `values` to the nearest numbers representable in `dtype`, including subnormals."""
    exponents = compute_ulp_exponents(values, dtype)
    return np.ldexp(np.rint(np.ldexp(values, -exponents)), exponents)


def round_to_bits(values: Array, bits: int) -> Array:
    """Round `values` to nearest with `bits` significand bits: 8 for bf16, 11 for TF32."""
    fraction, exponent = np.frexp(values)
    return np.ldexp(np.rint(np.ldexp(fraction, bits)), exponent - bits)


@lru_cache(maxsize=None)
def _get_value_table(distribution: str, dtype: str) -> Array:
    table, dtype_info = TABLE_BUILDERS[distribution](dtype), DTYPES[dtype]
    if dtype_info.magnitude_range:
        # Integers span their full range, to detect a kernel whose partial sums saturate.
        scale = (
            dtype_info.magnitude_range[1] / _INTEGER_RANGE_SIGMAS if dtype_info.is_integer else 1.0
        )
        table = np.copysign(np.clip(scale * np.abs(table), *dtype_info.magnitude_range), table)
    if dtype_info.is_integer:
        table = np.copysign(np.ceil(np.abs(table)), table)
    elif dtype_info.size < np.dtype(dtype_info.numpy_dtype).itemsize:
        table = round_to_bits(table, get_significand_bits(dtype))
    return np.empty(0, dtype_info.numpy_dtype).real.dtype.type(table)


def draw_from_table(table: Array, shape: tuple[int, ...], *key: int) -> Array:
    """Return an array of `shape` with random elements of `table`, seeded with `key`."""
    samples = np.empty(math.prod(shape), table.dtype)
    indices = generate_random_indices(samples.size, *key)
    for start in range(
        0, samples.size, _CHUNK_SIZE
    ):  # Chunked, because `take` upcasts its indices.
        chunk = slice(start, start + _CHUNK_SIZE)
        table.take(indices[chunk], out=samples[chunk], mode="wrap")
    return samples.reshape(shape)


def generate_random_array(
    shape: tuple[int, ...], dtype: str, distribution: str, *key: int
) -> Array:
    """Return a NumPy array of random values that are exactly representable in `dtype`."""
    table, dtype_info = _get_value_table(distribution, dtype), DTYPES[dtype]
    if dtype_info.is_complex:
        return draw_from_table(table, (*shape, 2), *key).view(dtype_info.numpy_dtype).reshape(shape)
    return draw_from_table(table, shape, *key)
