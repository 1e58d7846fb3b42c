"""The reference matmul, error metrics and probes, checked against exact rational arithmetic."""

import math
from fractions import Fraction
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gemmlab.studies.precision.remote.arithmetic import describe_arithmetic
from gemmlab.studies.precision.remote.exact import (
    compute_difference,
    compute_exact_matmul,
    compute_max_difference,
    decode_sample,
    encode_checksums,
    encode_sample,
    measure_errors,
)
from gemmlab.studies.precision.remote.operations import AccuracyOperation
from gemmlab.studies.precision.views import compute_pareto_front
from gemmlab.worker.operands import generate_random_array, get_min_exponent, round_to_dtype
from gemmlab.worker.spec import Case, Shape
from gemmlab.worker.validation import hash_output

seeds = st.integers(0, 10_000)


def create_operands(dtype, values, k=64, size=16, seed=0):
    return AccuracyOperation().generate_operands(
        Case(Shape.from_sizes(size, size, k), dtype, values=values, seed=seed)
    )


@given(seeds, st.integers(1, 70), st.sampled_from(["normal", "wide", "cancelling", "subnormal"]))
def test_reference_is_more_precise_than_f64(seed, k, values):
    a, b = create_operands("f64", values, k, size=2, seed=seed)
    high, low = compute_exact_matmul(a, b)
    for i, j in np.ndindex(2, 2):
        terms = [Fraction(x) * Fraction(y) for x, y in zip(a[i], b[:, j], strict=True)]
        error = Fraction(high[i, j]) + Fraction(low[i, j]) - sum(terms)
        assert abs(error) <= sum(map(abs, terms)) / 2**95


@given(st.floats(-6e4, 6e4), st.integers(-160, 0), st.sampled_from(["f16", "f32"]))
def test_round_to_dtype_matches_hardware_cast(value, exponent, dtype):
    exact = np.array([value, math.ldexp(value, exponent), math.ldexp(value, exponent // 4)])
    cast = exact.astype({"f16": np.float16, "f32": np.float32}[dtype])
    assert (round_to_dtype(exact, dtype) == cast).all()


@pytest.mark.parametrize("dtype", ["f16", "bf16", "f32", "f64"])
def test_operand_distributions_match_their_names(dtype):
    kinds = ("normal", "uniform", "wide", "cancelling", "subnormal")
    operands_by_kind = {
        kind: [operand.astype(float) for operand in create_operands(dtype, kind)] for kind in kinds
    }
    for operand in (operand for pair in operands_by_kind.values() for operand in pair):
        assert (round_to_dtype(operand, dtype) == operand).all()
    assert 0 < operands_by_kind["uniform"][0].min() < operands_by_kind["uniform"][0].max() <= 1
    assert np.ptp(np.log2(abs(operands_by_kind["wide"][0]))) > (10 if dtype == "f16" else 35)
    assert 0 < abs(operands_by_kind["subnormal"][0]).max() < 2.0 ** get_min_exponent(dtype)
    norms = {
        kind: np.linalg.norm(np.matmul(*operands_by_kind[kind]))
        for kind in ("normal", "cancelling")
    }
    assert 0 < norms["cancelling"] < norms["normal"] / 50


def test_operands_have_machine_independent_hash():
    kinds = ("normal", "uniform", "wide", "cancelling", "subnormal")
    arrays = [
        operand for values in kinds for operand in create_operands("f64", values, size=4, k=4)
    ]
    assert hash_output(np.stack(arrays)) == "b4eb3bec4fa1aff8"


@pytest.mark.parametrize("dtype", ["f32", "f64", "c64", "c128"])
def test_matmul_error_lies_between_rounding_error_and_bound(dtype):
    a, b = create_operands(dtype, "normal", k=512)
    errors = measure_errors(a, b, a @ b, dtype)
    assert 0 < errors["nearest_error"] < errors["rel_error"] < errors["error_bound"] / 100
    assert abs(errors["bias"]) < 6 * errors["bias_error"]


def test_injected_errors_are_measured():
    a, b = create_operands("f32", "normal")
    exact = a.astype(float) @ b
    scaled_errors = measure_errors(a, b, exact * 0.999, "f32")
    assert (scaled_errors["bias"], scaled_errors["rel_error"]) == pytest.approx((-1e-3, 1e-3))
    shifted_errors = measure_errors(a, b, exact + 3 * np.spacing(exact.astype(np.float32)), "f32")
    assert (shifted_errors["ulp_median"], shifted_errors["ulp_max"]) == pytest.approx((3, 3))
    assert measure_errors(a, b, exact * np.nan, "f32") == {}


@given(seeds, st.sampled_from(["f16", "f32", "f64", "c64", "i32"]))
def test_stored_sample_contains_output_elements(seed, dtype):
    output = generate_random_array((3, 20, 9), dtype, "normal", seed)
    sample = decode_sample(encode_sample(output, dtype), dtype)
    assert len(sample) > 40
    assert np.isin(sample, output).all()


@given(seeds, st.integers(0, 9999))
def test_stored_sums_detect_change_in_any_element(seed, index):
    output = generate_random_array((10_000,), "f32", "normal", seed)
    changed = output.copy()
    changed[index] = np.nextafter(changed[index], np.float32(9))
    sums = [decode_sample(encode_checksums(x), "f64") for x in (output, changed)]
    assert np.linalg.norm(sums[1] - sums[0]) == pytest.approx(changed[index] - output[index], 0.01)


def test_difference_is_measured_in_ulps_of_typical_element():
    first = np.array([1.5, -1.5, 1.5, 1e-9], np.float32)
    second = first + np.array([0, 0, 0, 2.0**-22], np.float32)
    actual = compute_difference(first, second, "f32")
    assert (actual.ulps, actual.changed_fraction) == pytest.approx((2, 0.25))
    assert compute_difference(first, first, "f32") == (0, 0, 0, 0)
    assert compute_difference(first, first * np.nan, "f32").relative == math.inf


@given(seeds, st.integers(2, 6))
def test_max_difference_equals_pairwise_maximum(seed, count):
    noise = generate_random_array((count, 8), "f32", "normal", seed)
    encoded_samples = [encode_sample(1 + x / 1024, "f32") for x in noise]
    pairs = combinations((decode_sample(encoded, "f32") for encoded in encoded_samples), 2)
    max_difference = max(compute_difference(*pair, "f32").max_deviation for pair in pairs)
    assert compute_max_difference(encoded_samples, "f32").max_deviation == pytest.approx(
        max_difference, rel=0.01
    )
    assert (
        compute_max_difference(
            [*encoded_samples, encode_sample(noise[0] * np.inf, "f32")], "f32"
        ).max_deviation
        == np.inf
    )


def round_to_bits(value, bits, round_function=round):
    if not value:
        return value
    unit = Fraction(2) ** (math.frexp(value)[1] - bits)
    return round_function(value / unit) * unit


def simulate_processor(
    input_bits,
    accumulator_bits,
    output_bits,
    is_fused,
    round_function=round,
    is_reversed=False,
    flush_threshold=0,
):
    """Return a function that computes dot products with the given bit widths and rounding."""

    def compute_dot_product(terms):
        total = Fraction(0)
        for index in sorted(terms, reverse=is_reversed):
            x, y = (
                round_to_bits(Fraction(x if abs(x) >= flush_threshold else 0), input_bits)
                for x in terms[index]
            )
            total = round_to_bits(
                total + (x * y if is_fused else round_to_bits(x * y, accumulator_bits)),
                accumulator_bits,
                round_function,
            )
        return float(round_to_bits(total, output_bits, round_function))

    return lambda sums: [compute_dot_product(terms) for terms in sums]


@pytest.mark.parametrize("is_reversed", [False, True])
@pytest.mark.parametrize(
    ("dtype", "processor_arguments", "expected"),
    [
        ("f32", (24, 24, 24, True), (24, 24, "fused", "to nearest")),
        ("f32", (24, 24, 24, False), (24, 24, "rounded", "to nearest")),
        ("f32", (24, 53, 24, False), (24, 53, "exact", "to nearest")),
        ("f32", (11, 25, 24, True, math.trunc), (11, 25, "exact", "toward zero")),
        ("f32", (8, 24, 24, True), (8, 24, "exact", "to nearest")),
        ("f16", (11, 11, 11, True), (11, 11, "fused", "to nearest")),
        ("f16", (11, 24, 11, True, math.ceil), (11, 24, "exact", "upward")),
        ("bf16", (8, 24, 8, True, math.floor), (8, 24, "exact", "downward")),
        ("f64", (53, 53, 53, False), (53, 53, "rounded", "to nearest")),
    ],
)
def test_probes_recover_processor_arithmetic(dtype, processor_arguments, expected, is_reversed):
    actual = describe_arithmetic(
        simulate_processor(*processor_arguments, is_reversed=is_reversed), dtype
    )
    names = ("input_bits", "accumulator_bits", "products", "rounding")
    assert tuple(actual[name] for name in names) == expected


def test_probes_distinguish_flushed_inputs_from_flushed_outputs():
    actual = describe_arithmetic(
        simulate_processor(24, 24, 24, True, flush_threshold=2.0**-126), "f32"
    )
    assert (actual["subnormal_inputs"], actual["subnormal_outputs"]) == ("flushed", "kept")


@given(st.lists(st.tuples(st.integers(1, 9), st.integers(1, 9)), min_size=1))
def test_pareto_front_contains_only_nondominated_points(points):
    def is_dominated(p):
        return any(q != p and q[0] <= p[0] and q[1] >= p[1] for q in points)

    assert compute_pareto_front(points) == sorted({p for p in points if not is_dominated(p)})
