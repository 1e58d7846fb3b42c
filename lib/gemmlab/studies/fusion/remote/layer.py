"""A TensorFlow layer (contraction, bias and activation) and its float64 reference.

The layer is defined by the case extras activation, fusing, spelling, bias_shape and convolution.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import Any, Callable

import numpy as np

from ....worker.backends import Backend, Binder, create_binder
from ....worker.backends import tensorflow_evidence as evidence
from ....worker.backends.tensorflow import TensorFlow
from ....worker.dtypes import DTYPES
from ....worker.matmul import apply_transposes, generate_ternary_operands
from ....worker.operands import Array, generate_random_array
from ....worker.operation import OPERATIONS, Operation
from ....worker.spec import Case, UnsupportedError
from ....worker.timing import Call
from ....worker.validation import (
    ValidationResult,
    compare_rows,
    compute_tolerance,
    compute_verified_matmul,
)
from .convolution import DEPTHWISE, Convolution

#: Approximate standard deviation of an activation's input. Relu6 must clip some values and Tanh
#: must not saturate for all, or validation could not distinguish the activations.
_PREACTIVATION_STD = 3.0
#: Additional tolerance in unit roundoffs: the bias and the activation each round once more.
_EPILOGUE_ROUNDOFFS = 2.0
#: Winograd transforms amplify rounding errors. A missing term or TF32 still exceeds this factor.
_WINOGRAD_TOLERANCE_FACTOR = 8.0
#: TensorFlow stores the slope as f32, so this value is exactly representable in every dtype.
LEAKY_SLOPE = 0.25


def _compute_gelu(x: Array) -> Array:
    tails = np.fromiter(map(math.erfc, (x / -math.sqrt(2)).flat), np.float64, x.size)
    return x / 2 * tails.reshape(x.shape)


def _compute_approximate_gelu(x: Array) -> Array:
    return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * x * (1 + 0.044715 * x * x)))


#: Reference implementations, in float64 and without TensorFlow.
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "none": lambda x: x,
    "Relu": lambda x: np.maximum(x, 0),
    "Relu6": lambda x: np.clip(x, 0, 6),
    "LeakyRelu": lambda x: np.maximum(x, LEAKY_SLOPE * x),
    "Tanh": np.tanh,
    "Sigmoid": lambda x: (1 + np.tanh(x / 2)) / 2,
    "Elu": lambda x: np.where(x > 0, x, np.expm1(np.minimum(x, 0))),
    "Gelu": _compute_gelu,
    "GeluApproximate": _compute_approximate_gelu,
}


def convolve(image: Array, weights: Array, stride: int, depthwise: bool) -> Array:
    """Return the reference convolution: the sum of one shifted `image` per filter tap."""
    geometry = Convolution(image.shape, weights.shape, stride)
    spans = [(count - 1) * stride + 1 for count in geometry.output_spatial_shape]
    padding = [
        max(0, span + width - 1 - size)
        for span, width, size in zip(spans, geometry.window, image.shape[1:-1])
    ]
    # SAME padding puts the odd element at the end.
    padded = np.pad(
        image, [(0, 0), *((amount // 2, amount - amount // 2) for amount in padding), (0, 0)]
    )
    total: Array = 0.0
    for tap in np.ndindex(*geometry.window):
        slices = (slice(start, start + span, stride) for start, span in zip(tap, spans))
        pixels = padded[(slice(None), *slices)].reshape(-1, image.shape[-1])
        tap_weights = weights[tap]
        total += (
            pixels[..., None] * tap_weights
            if depthwise
            else compute_verified_matmul(pixels, tap_weights)
        )
    return total.reshape(len(image), *geometry.output_spatial_shape, -1)


def _get_convolution(case: Case) -> Convolution:
    return Convolution.from_text(case.get_extra("convolution"))


def _build_contraction(tf: Any, case: Case) -> Callable[..., Any]:
    if case.op == "MatMul":
        transpose_flags = {
            "transpose_a": case.shape.transpose_a,
            "transpose_b": case.shape.transpose_b,
        }
        return partial(tf.matmul, **transpose_flags)
    geometry = _get_convolution(case)
    strides = [1, *[geometry.stride] * len(geometry.window), 1]
    op = getattr(tf.raw_ops, case.op)
    return lambda image, weights: op(input=image, filter=weights, strides=strides, padding="SAME")


def _build_bias_add(tf: Any, case: Case) -> Callable[[Any, Any], Any]:
    if case.get_extra("spelling") == "plus":
        return lambda x, bias: x + bias
    if case.get_extra("bias_shape") == "N":
        return lambda x, bias: tf.nn.bias_add(x, bias)
    return lambda x, bias: tf.nn.bias_add(x, tf.reshape(bias, [-1]))  # It requires rank 1.


def _build_activation(tf: Any, name: str) -> Callable[[Any], Any]:
    if name == "none":
        return lambda x: x
    if name == "LeakyRelu":
        return partial(tf.nn.leaky_relu, alpha=LEAKY_SLOPE)
    if not name.startswith("Gelu"):
        return partial(getattr(tf.nn, name.lower()))
    if not hasattr(tf.nn, "gelu"):
        raise UnsupportedError("Gelu needs TensorFlow 2.4 or later")
    return partial(tf.nn.gelu, approximate=name == "GeluApproximate")


def _compute_mean_square(array: Array) -> float:
    return float(np.mean(array * array))


def _compute_layer_tolerance(case: Case, narrow_sums: bool = False) -> float:
    epilogue = _EPILOGUE_ROUNDOFFS * DTYPES[case.dtype].roundoff
    return compute_tolerance(case.dtype, case.shape.k, narrow_sums) + epilogue


def _can_use_winograd(case: Case) -> bool:
    """Return whether cuDNN may select a Winograd algorithm for `case`."""
    if case.op != "Conv2D" or case.dtype not in ("f32", "tf32", "f16"):
        return False
    geometry = _get_convolution(case)
    return geometry.stride == 1 and geometry.window in ((3, 3), (5, 5))


def _compare_with_reference(
    case: Case, operands: list[Array], output: Array, max_error: float
) -> ValidationResult:
    x, weights, bias = (operand.astype(np.float64) for operand in operands)
    if case.op == "MatMul":
        contracted = compute_verified_matmul(*apply_transposes(case, [x, weights]))
    else:
        contracted = convolve(x, weights, _get_convolution(case).stride, case.op == DEPTHWISE)
    reference = ACTIVATIONS[case.get_extra("activation")](contracted + bias)
    if output.shape != reference.shape:
        return ValidationResult(None, f"the output has shape {output.shape}, not {reference.shape}")
    # No activation here amplifies errors much, so they scale with the activation's input.
    preactivation_mean_square = case.shape.k * _compute_mean_square(x) * _compute_mean_square(
        weights
    ) + _compute_mean_square(bias)
    return compare_rows(output, reference, max_error, preactivation_mean_square * output.shape[-1])


class LayerOperation(Operation):
    supports_runtime_estimate = True
    writes_output = True

    def generate_operands(self, case: Case) -> list[Array]:
        operand_shapes, channels = (case.shape.a, case.shape.b), case.shape.n
        if case.op != "MatMul":
            geometry = _get_convolution(case)
            operand_shapes, channels = (
                (geometry.image, geometry.filter),
                case.shape.batch * case.shape.n,
            )
        bias_shape = (channels,) if case.get_extra("bias_shape") == "N" else (1, channels)
        x, weights, bias = (
            generate_random_array(shape, case.dtype, case.values, case.seed, operand_index)
            for operand_index, shape in enumerate((*operand_shapes, bias_shape))
        )
        # A power of two leaves the values exact in every dtype.
        weights *= 2.0 ** round(math.log2(_PREACTIVATION_STD / math.sqrt(case.shape.k)))
        return [x, weights, bias]

    def create_binder(self, backend: Backend, case: Case) -> Binder:
        assert isinstance(backend, TensorFlow)
        tf = backend.tf
        contract, add_bias = _build_contraction(tf, case), _build_bias_add(tf, case)
        activate = _build_activation(tf, case.get_extra("activation"))
        is_fusion_blocked = case.get_extra("fusing") == "off"

        def compute_layer(x: Any, weights: Any, bias: Any) -> Any:
            y = contract(x, weights)
            if is_fusion_blocked:
                # Disabling remapping is not enough: oneDNN's pass still merges Conv2D with its
                # bias. No pass fuses across Snapshot, which forwards its buffer without a copy.
                y = tf.raw_ops.Snapshot(input=y)
            return activate(add_bias(y, bias))

        return create_binder(backend.compile_for_mode(compute_layer, case.mode))

    def validate_output(
        self, backend: Backend, case: Case, operands: list[Array], output: Array
    ) -> ValidationResult:
        strict_result = _compare_with_reference(
            case, operands, output, _compute_layer_tolerance(case)
        )
        if not strict_result.problem:
            return strict_result
        validation = (
            self._check_known_precision_losses(backend, case, operands, output) or strict_result
        )
        if validation.problem and _can_use_winograd(case) and backend.setup.on_gpu:
            lenient_result = _compare_with_reference(
                case, operands, output, _WINOGRAD_TOLERANCE_FACTOR * _compute_layer_tolerance(case)
            )
            return (
                strict_result
                if lenient_result.problem
                else replace(lenient_result, note_code="winograd")
            )
        return validation

    def _check_known_precision_losses(
        self, backend: Backend, case: Case, operands: list[Array], output: Array
    ) -> ValidationResult | None:
        """Validate `output` with the tolerance of 16-bit accumulation or of f32 Gelu constants.

        Return None unless it passes, and control cases free of that precision loss pass too.
        """
        linear_case = replace(
            case, extras=tuple({**dict(case.extras), "activation": "none"}.items())
        )
        if DTYPES[case.dtype].size == 2:
            note_code, max_error = "narrow-sums", _compute_layer_tolerance(case, narrow_sums=True)
            integer_operands = generate_ternary_operands(case, [x.shape for x in operands])
            controls = [
                (linear_case, integer_operands, 0.0),
                (case, integer_operands, _compute_layer_tolerance(case)),
            ]
        elif case.dtype == "f64" and case.get_extra("activation").startswith("Gelu"):
            note_code, max_error = "narrow-gelu", DTYPES["f32"].roundoff
            controls = [(linear_case, operands, _compute_layer_tolerance(case))]
        else:
            return None
        lenient_result = _compare_with_reference(case, operands, output, max_error)
        if lenient_result.problem or not all(
            self._is_control_correct(backend, *control) for control in controls
        ):
            return None
        return replace(lenient_result, note_code=note_code)

    def _is_control_correct(
        self, backend: Backend, case: Case, operands: list[Array], max_error: float
    ) -> bool:
        output = self.create_binder(backend, case)(
            *(backend.to_device(x, case.dtype) for x in operands)
        )()
        return not _compare_with_reference(
            case, operands, backend.to_host(output)[0], max_error
        ).problem

    def observe_kernel(self, backend: Backend, case: Case, call: Any) -> dict[str, Any]:
        assert isinstance(backend, TensorFlow)
        diagnostics = backend.observe_kernel(case, call)
        if case.mode == "xla":
            return (
                diagnostics  # XLA compiles the whole function, and leaves no `fused_ops` to read.
            )
        # A function exposes its graph only on its first call, which the backend has already made.
        fresh_call: Call = self.create_binder(backend, case)(*call.args)
        ops = evidence.list_executed_ops(backend.tf, case.mode, fresh_call)
        fusion, graph = evidence.classify_fusion(ops, case.op), evidence.format_ops(ops)
        if case.get_extra("fusing") == "off" and fusion != "none":
            raise UnsupportedError(f"the baseline could not be kept unfused: it ran as {graph}")
        return {**diagnostics, "fusion": fusion, "graph": graph}


OPERATIONS["layer"] = LayerOperation()
