"""Detect the integer width of a loaded BLAS and LAPACK, using calls that are safe for both widths.

Every integer is passed as a pointer to an int64. A 32-bit library reads the low half, which comes
first on a little-endian machine.
"""

from __future__ import annotations

import ctypes
import importlib
import importlib.util
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, Callable

import numpy as np

from ....worker import host
from ....worker.backends import Backend, mkl, require_module
from ....worker.operands import Array
from ....worker.spec import Case, UnsupportedError

#: Name mangling of Fortran routines, which lets several builds coexist in one process.
SYMBOL_PATTERNS = ("{}_", "{}_64_", "scipy_{}_", "scipy_{}_64_")
#: Library -> an extension module that is linked to its BLAS and LAPACK.
_EXTENSION_MODULES = {
    "NumPy": "numpy.linalg._umath_linalg",
    "SciPy": "scipy.linalg._flapack",
    "PyTorch": "torch._C",
}


def load_library(library: str) -> str:
    """Load `library`, and return the path of the shared object that resolves its BLAS symbols."""
    if library == "oneMKL":
        return str(mkl.load_library()._name)
    if library == "PyTorch":
        require_module("torch", "torch")
    elif importlib.util.find_spec(library.lower()) is None:
        raise UnsupportedError(f"{library} is not installed")
    return str(importlib.import_module(_EXTENSION_MODULES[library]).__file__)


def create_routine_resolver(library: str, symbols: str) -> Callable[[str], Any]:
    """Return a function that resolves a routine name to the routine that `library` calls.

    `symbols` selects one of oneMKL's two symbol sets, `plain` or `_64`.
    """
    path = load_library(library)
    handle, patterns = ctypes.CDLL(path), list(SYMBOL_PATTERNS)
    if library == "oneMKL":
        patterns = [SYMBOL_PATTERNS[symbols == "_64"]]
    else:
        binary = Path(path).read_bytes()
        patterns.sort(
            key=lambda candidate: b"\0%b\0" % candidate.format("dgetrf").encode() not in binary
        )
    for pattern in patterns:
        if all(hasattr(handle, pattern.format(name)) for name in ("ddot", "dgetrf")):
            return lambda name: getattr(handle, pattern.format(name))
    raise UnsupportedError(f"{library} exports no {patterns[0].format('ddot')} to probe")


def get_defining_file(routine: Any) -> str:
    """Return the name of the shared object that defines `routine`."""
    dl_info = (ctypes.c_char_p * 4)()  # A Dl_info, whose first field is the path.
    ctypes.CDLL(None).dladdr(ctypes.cast(routine, ctypes.c_void_p), dl_info)
    return os.path.basename(os.fsdecode(dl_info[0] or b"unknown"))


def _to_int64_pointer(value: int) -> Any:
    if sys.byteorder != "little":
        raise UnsupportedError("the width probes are safe only on a little-endian machine")
    return ctypes.byref(ctypes.c_int64(value))


def detect_index_bits(ddot: Any) -> int:
    """Return the BLAS index width, using a length that is 2 as int32 and negative as int64."""
    ones, ddot.restype = np.ones(2), ctypes.c_double
    total = ddot(
        _to_int64_pointer(2 - (1 << 32)),
        ones.ctypes,
        _to_int64_pointer(1),
        ones.ctypes,
        _to_int64_pointer(1),
    )
    if total not in (0.0, 2.0):
        raise ValueError(f"ddot returned {total}, which fits neither width")
    return 32 if total else 64


def factorize_lu(getrf: Any, matrix: Array) -> tuple[Array, Array]:
    """Return the LU factors of `matrix`, and the int64 pivot buffer, initialized to -1."""
    factors, size = np.array(matrix, order="F"), len(matrix)
    pivots, getrf.restype = np.full(size, -1, np.int64), None
    getrf(
        _to_int64_pointer(size),
        _to_int64_pointer(size),
        factors.ctypes,
        _to_int64_pointer(size),
        pivots.ctypes,
        _to_int64_pointer(0),
    )
    return factors, pivots


def detect_pivot_bits(dgetrf: Any) -> int:
    """Return the LAPACK pivot width, using a matrix whose pivots are all 3."""
    pivots = factorize_lu(dgetrf, np.array([[1.0, 2, 3], [4, 5, 6], [7, 8, 10]]))[1]
    halves = pivots.view(np.int32).tolist()
    if halves not in ([3, 3, 3, -1, -1, -1], [3, 0, 3, 0, 3, 0]):
        raise ValueError(f"dgetrf wrote the pivots {halves}, which fit neither width")
    return 32 if halves[-1] else 64


_PROBES = {"ddot": detect_index_bits, "dgetrf": detect_pivot_bits}


def probe_library_widths(backend: Backend, case: dict[str, Any]) -> dict[str, Any]:
    """Return the index and pivot widths of the library in `case`, and the symbols probed."""
    spec = Case.from_json(case)
    ddot, dgetrf = map(
        create_routine_resolver(spec.get_extra("library"), spec.get_extra("symbols")), _PROBES
    )
    return {
        "index_bits": detect_index_bits(ddot),
        "pivot_bits": detect_pivot_bits(dgetrf),
        "probed": f"{ddot.__name__}, {dgetrf.__name__}",
        "defined_in": ", ".join(
            dict.fromkeys([get_defining_file(ddot), get_defining_file(dgetrf)])
        ),
    }


def _probe_loaded_symbols() -> dict[str, dict[str, int]]:
    """Return the integer width of each probed symbol in each loaded file that defines it."""
    handles = []
    for path in host.list_loaded_libraries(r"\.so(\.|$)"):
        with suppress(OSError):  # Mapped, but not as a library.
            handles.append(ctypes.CDLL(path, os.RTLD_NOLOAD))
    widths: dict[str, dict[str, int]] = {}
    for name, probe in _PROBES.items():
        for symbol in (pattern.format(name) for pattern in SYMBOL_PATTERNS):
            routines = [getattr(handle, symbol) for handle in handles if hasattr(handle, symbol)]
            routines_by_file = {get_defining_file(routine): routine for routine in routines}
            widths[symbol] = {file: probe(routine) for file, routine in routines_by_file.items()}
    return widths


def find_width_clashes(backend: Backend, case: dict[str, Any]) -> dict[str, Any]:
    """Load the libraries of `case` together, and find symbols defined with two widths."""
    loaded_libraries = []
    for library in Case.from_json(case).get_extra("library").split(", "):
        with suppress(UnsupportedError):
            load_library(library)
            loaded_libraries.append(library)
    widths = _probe_loaded_symbols()
    clashing_symbols = [
        symbol for symbol, widths_by_file in widths.items() if len(set(widths_by_file.values())) > 1
    ]
    definitions = (
        f"{bits}-bit in {file}"
        for symbol in clashing_symbols
        for file, bits in widths[symbol].items()
    )
    return {
        "loaded": ", ".join(loaded_libraries),
        "clashing": " and ".join(clashing_symbols),
        "defined_in": ", ".join(dict.fromkeys(definitions)),
    }
