"""Export a NumPy array through DLPack without a copy. bf16 is stored as int16 bit patterns."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from ..operands import Array

_DLPACK_CPU, _DLPACK_BFLOAT = 1, 4
_DLPACK_CODES = {"i": 0, "f": 2, "c": 5}
#: Keeps alive what capsules point to. They have no deleter, but a probe's process is short-lived.
_EXPORTED_BUFFERS: list[Any] = []


class _ManagedTensor(ctypes.Structure):
    """DLPack's DLManagedTensor. NumPy exports one only from 1.22, and never for bf16."""

    _fields_ = (
        *(("data", ctypes.c_void_p), ("device", ctypes.c_int32 * 2), ("rank", ctypes.c_int32)),
        *(("code", ctypes.c_uint8), ("bits", ctypes.c_uint8), ("lanes", ctypes.c_uint16)),
        *(("shape", ctypes.c_void_p), ("strides", ctypes.c_void_p), ("offset", ctypes.c_uint64)),
        *(("context", ctypes.c_void_p), ("deleter", ctypes.c_void_p)),
    )


def create_capsule(array: Array, dtype: str) -> Any:
    dimensions = np.array(array.shape, np.int64)
    type_code = _DLPACK_BFLOAT if dtype == "bf16" else _DLPACK_CODES[array.dtype.kind]
    tensor = _ManagedTensor(
        array.ctypes.data,
        (_DLPACK_CPU, 0),
        array.ndim,
        type_code,
        8 * array.itemsize,
        1,
        dimensions.ctypes.data,
    )
    name = ctypes.create_string_buffer(b"dltensor")
    _EXPORTED_BUFFERS.append((array, dimensions, tensor, name))
    new_capsule = ctypes.pythonapi.PyCapsule_New
    new_capsule.restype = ctypes.py_object
    return new_capsule(ctypes.byref(tensor), name, None)
