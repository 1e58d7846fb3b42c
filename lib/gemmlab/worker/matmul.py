"""The matmul operation."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from .backends import Backend, Binder
from .backends.registry import BACKENDS
from .dtypes import DTYPES
from .operands import TABLE_SIZE, Array, draw_from_table, generate_random_array
from .operation import OPERATIONS, Operation
from .spec import Case
from .validation import (
    MatmulReference,
    ValidationResult,
    compute_tolerance,
    hash_output,
    validate_matmul,
)


def apply_transposes(case: Case, operands: list[Array]) -> list[Array]:
    """Return views of `operands` with the transposes of `case` applied."""
    transposes = (case.shape.transpose_a, case.shape.transpose_b)
    return [
        operand.swapaxes(-1, -2) if is_transposed else operand
        for operand, is_transposed in zip(operands, transposes)
    ]


def generate_ternary_operands(case: Case, shapes: list[tuple[int, ...]]) -> list[Array]:
    """Return operands of 0, 1 and -1, whose dot products are exact in the dtype of `case`."""
    dtype_info = DTYPES[case.dtype]
    # Sums of random signs stay within 8 standard deviations, which the dtype must hold exactly.
    density = min(1.0, 1 / (8 * dtype_info.roundoff) / case.shape.k**0.5)
    table = np.zeros(TABLE_SIZE, dtype_info.numpy_dtype)
    count_per_sign = max(1, int(density * TABLE_SIZE / 2))
    table[:count_per_sign], table[count_per_sign : 2 * count_per_sign] = 1, -1
    return [
        draw_from_table(table, shape, operand_index) for operand_index, shape in enumerate(shapes)
    ]


class MatmulOperation(Operation):
    supports_runtime_estimate = True
    writes_output = True

    def __init__(self) -> None:
        #: (case, output hash) of exact kernels. It also applies to other modes with the same hash.
        self._exact_kernel_outputs: set[tuple[Case, str]] = set()

    def generate_operands(self, case: Case) -> list[Array]:
        return [
            generate_random_array(shape, case.dtype, case.values, case.seed, operand_index)
            for operand_index, shape in enumerate((case.shape.a, case.shape.b))
        ]

    def create_binder(self, backend: Backend, case: Case) -> Binder:
        return backend.bind_matmul(case)

    def create_reference(
        self, backend: Backend, case: Case, operands: list[Array]
    ) -> MatmulReference:
        a, b = apply_transposes(case, operands)
        return MatmulReference(
            a, b, case.dtype, test_operand_dtype=not BACKENDS[backend.setup.backend].uses_numpy_blas
        )

    def validate_output(
        self, backend: Backend, case: Case, operands: list[Array], output: Array
    ) -> ValidationResult:
        reference = self.create_reference(backend, case, operands)
        strict = reference.validate(output, compute_tolerance(case.dtype, case.shape.k))
        if not strict.problem or DTYPES[case.dtype].size != 2:
            return strict
        # Some libraries accumulate 16-bit dtypes in 16 bits. The tolerance for that could hide a
        # missing term, so it applies only to a kernel that is exact on small integers.
        narrow_tolerance = compute_tolerance(case.dtype, case.shape.k, narrow_sums=True)
        lenient = reference.validate(output, narrow_tolerance)
        key = replace(case, mode="eager"), hash_output(output)
        if lenient.problem or not (
            key in self._exact_kernel_outputs or self._is_exact_on_small_integers(backend, case)
        ):
            return strict
        self._exact_kernel_outputs.add(key)
        return replace(lenient, note_code="narrow-sums")

    def _is_exact_on_small_integers(self, backend: Backend, case: Case) -> bool:
        operands = generate_ternary_operands(case, [case.shape.a, case.shape.b])
        call = self.create_binder(backend, case)(
            *(backend.to_device(operand, case.dtype) for operand in operands)
        )
        a, b = apply_transposes(case, operands)
        return not validate_matmul(a, b, backend.to_host(call())[0], "i64", 0.0).problem


OPERATIONS["product"] = MatmulOperation()
