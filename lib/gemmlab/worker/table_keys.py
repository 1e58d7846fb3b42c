"""Convert cases to tuning table keys, since the self-contained `routes` cannot import `Case`."""

from __future__ import annotations

from ..routes import Signature
from .dtypes import DTYPES
from .spec import Case, Setup


def create_signature(case: Case, setup: Setup) -> Signature:
    shape = case.shape
    return Signature(
        shape.a,
        shape.b,
        shape.transpose_a,
        shape.transpose_b,
        DTYPES[case.dtype].long_name,
        setup.device_name.lower() if setup.on_gpu else "cpu",
        setup.tf32,
    )
