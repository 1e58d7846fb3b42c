"""The geometry of a convolution: channels last, with SAME padding."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ....worker.spec import Shape

DEPTHWISE = "DepthwiseConv2dNative"
#: TensorFlow's name of each convolution -> its number of spatial axes.
SPATIAL_AXES = {"Conv2D": 2, "Conv3D": 3, DEPTHWISE: 2}


@dataclass(frozen=True)
class Convolution:
    #: Input shape: batch, spatial axes, channels.
    image: tuple[int, ...]
    #: Filter shape: window, input channels, output channels (depthwise: channel multiplier).
    filter: tuple[int, ...]
    stride: int = 1

    @property
    def window(self) -> tuple[int, ...]:
        return self.filter[:-2]

    @property
    def output_spatial_shape(self) -> tuple[int, ...]:
        return tuple(-(-size // self.stride) for size in self.image[1:-1])

    def to_matmul_shape(self, op: str) -> Shape:
        """Return the shape of the matmul that performs the same multiplications as `op`."""
        m, taps = self.image[0] * math.prod(self.output_spatial_shape), math.prod(self.window)
        channels, n = self.filter[-2:]
        if op == DEPTHWISE:
            return Shape.from_sizes(m, n, taps, (channels,))
        return Shape.from_sizes(m, n, taps * channels)

    def __str__(self) -> str:
        operands_text = "@".join("x".join(map(str, axes)) for axes in (self.image, self.filter))
        return operands_text if self.stride == 1 else f"{operands_text}/{self.stride}"

    @classmethod
    def from_text(cls, text: str) -> Convolution:
        """Parse the format that `__str__` produces."""
        operands_text, _, stride = text.partition("/")
        image, weights = (
            tuple(map(int, operand_text.split("x"))) for operand_text in operands_text.split("@")
        )
        return cls(image, weights, int(stride or 1))
