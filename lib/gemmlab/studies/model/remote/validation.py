"""Compare a call's outputs, updates and exception with the baseline's, element by element."""

from __future__ import annotations

import base64
import math
from typing import Any, Callable, NamedTuple, Sequence

import numpy as np

from ....worker.operands import Array

#: Upper bound on the output tolerance, even if rounding could explain a larger error.
MAX_OUTPUT_ERROR = 0.1
#: Optimizers such as Adam divide by the gradient magnitude, which amplifies small gradients' error.
UPDATE_TOLERANCE_FACTOR = 8.0
_MAX_UPDATE_ERROR = 0.5
#: A tolerance of at least this value indicates 16-bit arithmetic.
_MIN_HALF_TOLERANCE = 0.05
#: An output element near zero is the difference of larger terms, so its error is relative to at
#: least this fraction of the typical magnitude. In 16-bit arithmetic the fraction is 1.
_MIN_MAGNITUDE_FRACTION = 1 / 16
#: Magnitudes above a gap of this ratio, such as a mask of -1e9, are not typical.
_OUTLIER_RATIO = 30.0
_MAX_SORTED_ELEMENTS = 1 << 20
#: An ill-conditioned element may differ by this multiple of the baseline's own rounding noise.
_NOISE_FACTOR = 8.0
#: With a larger fraction of ill-conditioned elements, a match is inconclusive.
_MAX_ILL_CONDITIONED_FRACTION = 0.05
#: The redaction of a worker's replies caches recent strings, so each must be small.
_CHUNK_LENGTH = 1 << 14


class Effect(NamedTuple):
    """The outputs of one call and the values of the variables after it."""

    outputs: Sequence[Array]
    state: Sequence[Array]
    #: The name of the exception type, if the call raised.
    exception: str = ""


class Difference(NamedTuple):
    """The largest relative error of an output element, and of an element's update."""

    output_error: float = 0.0
    update_error: float = 0.0
    #: Empty if both are within their tolerances.
    problem: str = ""
    #: Whether so many elements match only within rounding noise that the match is inconclusive.
    is_ill_conditioned: bool = False


def compute_tolerance(roundoff: float) -> float:
    """Return the relative tolerance for outputs computed with the unit roundoff `roundoff`.

    A deep model has no useful rounding error bound, so it may lose about half of its digits.
    """
    return min(MAX_OUTPUT_ERROR, 4 * math.sqrt(roundoff))


def _is_exact(array: Array) -> bool:
    return array.dtype.kind in "biuOSU"


def _to_double_precision(array: Array) -> Array:
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def _replace_non_finite(array: Array) -> Array:
    """Return `array` in double precision, with NaN and infinities replaced by zero."""
    return np.nan_to_num(_to_double_precision(array), posinf=0, neginf=0)


def is_all_nan(effect: Effect) -> bool:
    outputs = [x for x in effect.outputs if x.size]
    return bool(outputs) and all(
        not _is_exact(x) and np.isnan(_to_double_precision(x)).all() for x in outputs
    )


def has_nan(effect: Effect) -> bool:
    arrays = (*effect.outputs, *effect.state)
    return any(not _is_exact(x) and np.isnan(x).any() for x in arrays)


def _compute_typical_magnitude(magnitudes: Array) -> float:
    """Return the median of the distinct nonzero magnitudes, without large outliers."""
    distinct = np.unique(magnitudes.ravel()[:: magnitudes.size // _MAX_SORTED_ELEMENTS | 1])
    distinct = distinct[distinct > 0]
    gaps = np.flatnonzero(distinct[1:] > _OUTLIER_RATIO * np.maximum(distinct[:-1], 1))
    typical = distinct[: gaps[0] + 1] if gaps.size else distinct
    return float(np.median(typical)) if typical.size else 0.0


def _compute_element_errors(
    actual: Array,
    expected: Array,
    initial_state: Array | None,
    perturbed: Sequence[Array],
    is_half: bool,
) -> Array:
    """Return each element's relative error; for a variable, that of its update.

    The noise observed in `perturbed`, which are other roundings of `expected`, is subtracted.
    """
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return np.full(max(1, expected.size), math.inf)
    if np.array_equal(actual, expected):
        return np.zeros(0)
    perturbed = [x for x in perturbed if x.shape == expected.shape]
    if _is_exact(expected):
        return np.all([actual != x for x in (expected, *perturbed)], axis=0).ravel().astype(float)
    finite = _replace_non_finite(expected)
    differences, magnitudes = np.abs(_replace_non_finite(actual) - finite), np.abs(finite)
    if perturbed:
        noise = np.max([np.abs(_replace_non_finite(x) - finite) for x in perturbed], axis=0)
        differences = differences - _NOISE_FACTOR * np.maximum(noise, np.median(noise))
    if initial_state is not None:
        # Storing a weight rounds it, even if the update is exact.
        epsilon = 2.0**-7 if expected.dtype.kind == "V" else np.finfo(expected.dtype).eps
        differences = differences - epsilon * magnitudes
        # Relative to the weight itself, a missing update would be undetectable.
        magnitudes = (
            np.abs(finite - _replace_non_finite(initial_state))
            if initial_state.shape == finite.shape
            else magnitudes
        )
    differences = np.maximum(differences, 0)
    if initial_state is not None and is_half:
        # 16-bit rounding flips single activations, which changes single gradients completely.
        differences = np.full(finite.shape, np.linalg.norm(differences.ravel()))
        magnitudes = np.full(finite.shape, np.linalg.norm(magnitudes.ravel()))
    fraction = 1.0 if is_half or initial_state is not None else _MIN_MAGNITUDE_FRACTION
    scales = np.maximum(magnitudes, fraction * _compute_typical_magnitude(magnitudes))
    with np.errstate(all="ignore"):
        errors = np.where(differences > 0, differences / scales, 0)
    actual, expected = _to_double_precision(actual), _to_double_precision(expected)
    is_equal = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
    is_finite = np.isfinite(actual) & np.isfinite(expected)
    return np.where(is_finite | is_equal, errors, math.inf).ravel()


def _compute_max_error(
    actual: Sequence[Array],
    expected: Sequence[Array],
    initial_state: Sequence[Array | None],
    get_perturbed: Callable[[], Sequence[Sequence[Array]]],
    limit: float,
    is_half: bool,
) -> tuple[float, bool]:
    """Return the maximum error, and whether too many elements meet `limit` only within noise."""
    if len(actual) != len(expected):
        return math.inf, False
    triples = list(zip(actual, expected, initial_state))
    max_errors, mismatch_count = [], 0
    for triple in triples:
        errors = _compute_element_errors(*triple, (), is_half)
        max_errors.append(float(errors.max(initial=0)))
        mismatch_count += int(np.count_nonzero(errors > limit))
    # Weights that the call does not update must not lower the fraction.
    element_count = sum(x.size for _, x, y in triples if y is None or not np.array_equal(x, y))
    is_ill_conditioned = mismatch_count > _MAX_ILL_CONDITIONED_FRACTION * element_count
    runs = get_perturbed() if mismatch_count else []
    for index in (i for i, error in enumerate(max_errors) if error > limit):
        _, reference, before = triples[index]
        perturbed = [run[index] for run in runs]
        errors = _compute_element_errors(*triples[index], perturbed, is_half)
        if before is not None and limit < errors.max() < math.inf:
            # An optimizer that takes a gradient's sign flips different elements in each rounding.
            noise = (_compute_element_errors(x, reference, before, (), is_half) for x in perturbed)
            noisy_count = max((np.count_nonzero(x > limit) for x in noise), default=0)
            if np.count_nonzero(errors > limit) <= _MAX_ILL_CONDITIONED_FRACTION * noisy_count:
                errors, is_ill_conditioned = errors[errors <= limit], True
        max_errors[index] = float(errors.max())
    return max(max_errors, default=0.0), is_ill_conditioned


def compare_effects(
    actual: Effect,
    expected: Effect,
    initial_state: Sequence[Array],
    output_tolerance: float,
    get_perturbed: Callable[[], Sequence[Effect]] = list,
) -> Difference:
    """Compare two calls that both started from the variable values `initial_state`.

    `get_perturbed` repeats the `expected` call with other rounding errors. It is called only if
    elements mismatch, as they do at a near tie, or where terms cancel.
    """
    if actual.exception != expected.exception:
        actual_behavior, expected_behavior = (
            f"raises {x.exception}" if x.exception else "returns a result"
            for x in (actual, expected)
        )
        return Difference(
            problem=f"it {actual_behavior}, and a plain tf.function {expected_behavior}"
        )
    is_half = output_tolerance >= _MIN_HALF_TOLERANCE
    update_tolerance = min(_MAX_UPDATE_ERROR, UPDATE_TOLERANCE_FACTOR * output_tolerance)
    output_error, has_noisy_outputs = _compute_max_error(
        actual.outputs,
        expected.outputs,
        [None] * len(expected.outputs),
        lambda: [x.outputs for x in get_perturbed()],
        output_tolerance,
        is_half,
    )
    update_error, has_noisy_updates = _compute_max_error(
        actual.state,
        expected.state,
        initial_state,
        lambda: [x.state for x in get_perturbed()],
        update_tolerance,
        is_half,
    )
    problems = (
        f"its {kind} differ from those of a plain tf.function by {error:.1e}"
        for kind, error, limit in (
            ("outputs", output_error, output_tolerance),
            ("updates", update_error, update_tolerance),
        )
        if not error <= limit
    )
    is_ill_conditioned = has_noisy_outputs or has_noisy_updates
    return Difference(output_error, update_error, next(problems, ""), is_ill_conditioned)


def encode_array(array: Array) -> bytes:
    """Return the elements as bytes. Each string is in hexadecimal and ends with a comma."""
    if array.dtype.kind == "O":
        return b"".join(x.hex().encode() + b"," for x in array.flat)
    return bytes(array.tobytes())


def decode_array(data: bytes, dtype: Any, shape: Sequence[int]) -> Array:
    """Invert `encode_array`. Raises `ValueError` if `data` does not fit `shape`."""
    if dtype.kind == "O":
        strings = [bytes.fromhex(x.decode()) for x in data.split(b",")[:-1]]
        return np.array(strings, object).reshape(shape)
    return np.frombuffer(data, dtype).reshape(shape)


def decode_arrays(data: bytes, templates: Sequence[Array]) -> list[Array]:
    """Split the concatenated encodings of arrays with the dtypes and shapes of `templates`."""
    arrays, offset = [], 0
    for template in templates:
        end = offset + len(encode_array(template))
        arrays.append(decode_array(data[offset:end], template.dtype, template.shape))
        offset = end
    if offset != len(data):
        raise ValueError(f"expected {offset} bytes, got {len(data)}")
    return arrays


def _serialize_array(array: Array) -> list[Any]:
    text = base64.b64encode(encode_array(array)).decode()
    chunks = [text[x : x + _CHUNK_LENGTH] for x in range(0, len(text), _CHUNK_LENGTH)]
    return [chunks, array.dtype.name, array.shape]


def _deserialize_array(chunks: Sequence[str], dtype: str, shape: Sequence[int]) -> Array:
    return decode_array(base64.b64decode("".join(chunks)), np.dtype(dtype), shape)


def serialize_effect(effect: Effect) -> list[Any]:
    """Return `effect` as JSON values."""
    outputs, state = (list(map(_serialize_array, x)) for x in (effect.outputs, effect.state))
    return [outputs, state, effect.exception]


def deserialize_effect(serialized: Sequence[Any]) -> Effect:
    outputs, state = ([_deserialize_array(*x) for x in arrays] for arrays in serialized[:2])
    return Effect(outputs, state, serialized[2])
