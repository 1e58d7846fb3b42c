"""Matmul operations that also report their error or data for bitwise comparison."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

import numpy as np

from ....worker import nativelog
from ....worker.backends import Backend, Binder
from ....worker.backends.numpy import get_openblas_string
from ....worker.dtypes import DTYPES
from ....worker.matmul import MatmulOperation, apply_transposes
from ....worker.operands import Array, generate_random_array, get_subnormal_exponent, round_to_dtype
from ....worker.operation import OPERATIONS
from ....worker.spec import Case
from ....worker.timing import Call
from ....worker.validation import ValidationResult, hash_output
from .exact import (
    compute_difference,
    encode_checksums,
    encode_sample,
    get_storage_dtype,
    measure_errors,
    to_real,
)

#: The relative size of a sum after cancellation. bf16 could not represent a smaller residual.
_CANCELLATION_RESIDUAL = 2.0**-6
#: The fraction of an output that can be zero merely because bf16 subnormals are coarse.
_MAX_ZERO_FRACTION = 0.1


def _get_compensation_exponent(dtype: str) -> int:
    """Return the exponent that scales the second operand so that only inputs are subnormal."""
    return 10 if dtype == "f16" else 100


def _scale_by_power_of_two(array: Array, exponent: int) -> Array:
    """Return `array * 2**exponent` in double precision, even if the factor is out of range."""
    return np.ldexp(to_real(array), exponent).view(np.result_type(array, np.float64))


def _round_to_carrier(array: Array, dtype: str) -> Array:
    """Return `array` rounded to the nearest values of `dtype`, in that dtype's carrier type."""
    rounded = round_to_dtype(to_real(array), dtype).view(np.result_type(array, np.float64))
    return rounded.astype(DTYPES[dtype].numpy_dtype)


def _generate_inputs(case: Case) -> list[Array]:
    shape, dtype = case.shape, case.dtype
    distributions = {"cancelling": ("normal", "normal"), "subnormal": ("subnormal", "normal")}
    a_distribution, b_distribution = distributions.get(case.values, (case.values, case.values))
    a = generate_random_array(shape.a, dtype, a_distribution, case.seed, 0)
    b = generate_random_array(shape.b, dtype, b_distribution, case.seed, 1)
    if case.values == "subnormal":
        b = _scale_by_power_of_two(b, _get_compensation_exponent(dtype)).astype(b.dtype)
    elif case.values == "cancelling":
        # The second half of each sum cancels nearly all of the first half.
        half = shape.k // 2
        a[:, half : 2 * half] = a[:, :half]
        b[half:] *= _CANCELLATION_RESIDUAL
        b[half : 2 * half] -= b[:half]
        b = _round_to_carrier(b, get_storage_dtype(dtype))
    return [a, b]


class AccuracyOperation(MatmulOperation):
    """A 2-D matmul that reports its error. The extra `emulated` rounds the inputs to TF32."""

    def generate_operands(self, case: Case) -> list[Array]:
        inputs = _generate_inputs(case)
        return (
            [_round_to_carrier(x, case.dtype) for x in inputs]
            if case.get_extra("emulated")
            else inputs
        )

    def create_binder(self, backend: Backend, case: Case) -> Binder:
        return backend.bind_matmul(
            replace(case, dtype="f32") if case.get_extra("emulated") else case
        )

    def validate_output(
        self, backend: Backend, case: Case, operands: list[Array], output: Array
    ) -> ValidationResult:
        if case.values != "subnormal" or output.shape != case.shape.output:
            return super().validate_output(backend, case, operands, output)
        # Validation squares the operands, so rescale them to the normal range to avoid underflow.
        a_exponent, b_exponent = (
            get_subnormal_exponent(case.dtype),
            _get_compensation_exponent(case.dtype),
        )
        normalized_operands = [
            _scale_by_power_of_two(operands[0], -a_exponent),
            _scale_by_power_of_two(operands[1], -b_exponent),
        ]
        output = _scale_by_power_of_two(output, -a_exponent - b_exponent)
        validation = super().validate_output(backend, case, normalized_operands, output)
        if np.mean(output == 0) > _MAX_ZERO_FRACTION and self._is_flush_to_zero(
            backend, case, normalized_operands, output
        ):
            return ValidationResult(validation.rel_error, note_code="flushed")
        return validation

    def _is_flush_to_zero(
        self, backend: Backend, case: Case, normalized_operands: list[Array], output: Array
    ) -> bool:
        """Return whether all wrong elements are zero, and `normalized_operands` compute right."""
        carrier_operands = [x.astype(DTYPES[case.dtype].numpy_dtype) for x in normalized_operands]
        call = self.create_binder(backend, case)(
            *(backend.to_device(x, case.dtype) for x in carrier_operands)
        )
        control = backend.to_host(call())[0]
        # The flush-to-zero mode is per thread, so only part of the output may be flushed.
        patched = np.where(output == 0, control, output)
        validate = super().validate_output
        return not any(
            validate(backend, case, normalized_operands, x).problem for x in (control, patched)
        )

    def compute_details(
        self, backend: Backend, case: Case, operands: list[Array], output: Array
    ) -> dict[str, Any]:
        if output.shape != case.shape.output:
            return {}
        a, b = _generate_inputs(case) if case.get_extra("emulated") else operands
        return measure_errors(a, b, output, case.dtype)


OPERATIONS["accuracy"] = AccuracyOperation()


#: Maximum rows and columns of an f64 output checked against the exact reference (25 matmuls).
_MAX_EXACT_SIZE = 32


def _measure_exact_error(case: Case, operands: list[Array], output: Array) -> dict[str, float]:
    """Return the relative error of a strided subset of `output` against the exact reference."""
    a, b, output = (x[(0,) * (x.ndim - 2)] for x in (*apply_transposes(case, operands), output))
    rows, columns = (slice(None, None, -(-size // _MAX_EXACT_SIZE)) for size in output.shape)
    errors = measure_errors(a[rows], b[:, columns], output[rows, columns], case.dtype)
    return {"rel_error": errors["rel_error"]} if errors else {}


def _get_effective_settings(backend: Backend) -> dict[str, str]:
    """Return the settings that the libraries report, after a call in a logging child process."""
    cnr_modes = re.findall(r"^MKL_VERBOSE .* CNR:(\S+)", nativelog.read_log(), re.M)
    settings = {"cbwr_seen": cnr_modes[-1] if cnr_modes else ""}
    if backend.info.uses_numpy_blas:
        settings["coretype_seen"] = get_openblas_string("get_corename")
    if backend.setup.get_extra("determinism"):
        settings["determinism_seen"] = "on" if backend.is_determinism_enabled() else "off"
    return settings


class ReproducibilityOperation(MatmulOperation):
    """A matmul that reports output samples, repeatability and batch dependence."""

    def _compute_output(self, backend: Backend, case: Case, operands: list[Array]) -> Array:
        call = self.create_binder(backend, case)(
            *(backend.to_device(x, case.dtype) for x in operands)
        )
        return backend.to_host(call())[0]

    def _measure_batch_dependence(
        self, backend: Backend, case: Case, operands: list[Array], output: Array
    ) -> dict[str, float]:
        """Return how the first row's output changes when computed alone or at other positions."""
        (a, b), first_row_output = operands, output[..., :1, :]
        row = np.ascontiguousarray(a[..., :1] if case.shape.transpose_a else a[..., :1, :])
        single_row_case = replace(case, shape=replace(case.shape, a=row.shape))
        single_row_difference = compute_difference(
            self._compute_output(backend, single_row_case, [row, b]), first_row_output, case.dtype
        )
        replicated_output = self._compute_output(
            backend, case, [np.broadcast_to(row, a.shape).copy(), b]
        )
        position_difference = compute_difference(
            replicated_output,
            np.broadcast_to(replicated_output[..., :1, :], replicated_output.shape),
            case.dtype,
        )
        return {
            "alone_share": single_row_difference.changed_fraction,
            "alone_largest": single_row_difference.max_deviation,
            "position_share": position_difference.changed_fraction,
            "position_largest": position_difference.max_deviation,
        }

    def compute_details(
        self, backend: Backend, case: Case, operands: list[Array], output: Array
    ) -> dict[str, Any]:
        details: dict[str, Any] = {
            "operands_digest": "".join(hash_output(x)[:8] for x in operands),
            "output_sample": encode_sample(output, case.dtype),
            "output_sums": encode_checksums(output),
        }
        # Under emulation, each further matmul takes seconds and would only test the emulator.
        if output.shape != case.shape.output or backend.setup.get_extra("emulated"):
            return details
        details["repeat_digest"] = hash_output(self._compute_output(backend, case, operands))
        if case.shape.m > 1:
            details.update(self._measure_batch_dependence(backend, case, operands, output))
        if DTYPES[case.dtype].roundoff == DTYPES["f64"].roundoff:  # Validation is also only f64.
            details.update(_measure_exact_error(case, operands, output))
        return details

    def observe_kernel(self, backend: Backend, case: Case, call: Call) -> dict[str, Any]:
        diagnostics = backend.observe_kernel(case, call)
        if not backend.setup.get_extra("emulated"):
            # The logging child is a separate process, so this tests cross-process repeatability.
            diagnostics["rerun_digest"] = hash_output(backend.to_host(call())[0])
        return {**diagnostics, **_get_effective_settings(backend)}


OPERATIONS["bits"] = ReproducibilityOperation()
