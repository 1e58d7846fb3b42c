"""Elementwise addition: the control that shows where TensorFlow places an ordinary op."""

from __future__ import annotations

import numpy as np

from ...worker.backends import Backend, Binder
from ...worker.operands import Array, generate_random_array
from ...worker.operation import OPERATIONS, Operation
from ...worker.spec import Case
from ...worker.validation import ValidationResult, compare_rows, compute_tolerance


class AdditionOperation(Operation):
    writes_output = True

    def generate_operands(self, case: Case) -> list[Array]:
        return [
            generate_random_array(case.shape.output, case.dtype, case.values, case.seed, index)
            for index in range(2)
        ]

    def create_binder(self, backend: Backend, case: Case) -> Binder:
        return backend.bind_addition(case)

    def validate_output(
        self, backend: Backend, case: Case, operands: list[Array], output: Array
    ) -> ValidationResult:
        reference = np.add(*operands, dtype=np.result_type(operands[0], np.float64))
        return compare_rows(output, reference, compute_tolerance(case.dtype, 1))


OPERATIONS["addition"] = AdditionOperation()
