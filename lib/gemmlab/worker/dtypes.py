"""The number formats that gemmlab measures."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class DType:
    name: str
    #: The dtype's name in the libraries, such as `float32`.
    long_name: str
    #: The NumPy dtype that represents its values exactly.
    numpy_dtype: str
    size: int
    #: The unit roundoff: half of the machine epsilon, or 0 for integers.
    roundoff: float
    #: The dtypes of a matmul's output and accumulator. Empty means this dtype.
    output_name: str = ""
    accumulator_name: str = ""
    #: The minimum and maximum magnitude of operand values, for a dtype with a narrow range.
    magnitude_range: tuple[float, float] | None = None

    @property
    def output(self) -> DType:
        return DTYPES[self.output_name or self.name]

    @property
    def accumulator(self) -> DType:
        return DTYPES[self.accumulator_name or self.name]

    @property
    def is_complex(self) -> bool:
        return self.long_name.startswith("complex")

    @property
    def is_integer(self) -> bool:
        return self.roundoff == 0


DTYPES = {
    dtype.name: dtype
    for dtype in (
        DType("f16", "float16", "float16", 2, 2.0**-11, accumulator_name="f32"),
        DType("bf16", "bfloat16", "float32", 2, 2.0**-8, accumulator_name="f32"),
        DType("f32", "float32", "float32", 4, 2.0**-24),
        DType("tf32", "float32", "float32", 4, 2.0**-11, accumulator_name="f32"),
        DType("f64", "float64", "float64", 8, 2.0**-53),
        DType("i32", "int32", "int32", 4, 0.0),
        DType("i64", "int64", "int64", 8, 0.0),
        DType("c64", "complex64", "complex64", 8, 2.0**-24),
        DType("c128", "complex128", "complex128", 16, 2.0**-53),
        DType("i8", "int8", "int8", 1, 0.0, "i32", "i32", magnitude_range=(1, 127)),
        DType(
            "fp8",
            "float8_e4m3fn",
            "float32",
            1,
            2.0**-4,
            "bf16",
            "f32",
            magnitude_range=(2.0**-6, 448),
        ),
    )
}
#: The type prefix of a BLAS routine's name, as in sgemm.
BLAS_PREFIXES = {"f16": "h", "f32": "s", "f64": "d", "c64": "c", "c128": "z"}
