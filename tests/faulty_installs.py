"""Launch commands for real installs with an injected fault."""

import shlex
import sys


def build_faulty_numpy_command(expression):
    """Return a launch command under which `numpy.matmul` returns `expression` for f32 operands."""
    patch = (
        "import os, sys, numpy as np; mm = np.matmul;"
        "cut = lambda x: (np.ascontiguousarray(x).view('u4') >> 13 << 13).view('f4');"
        f"np.matmul = lambda a, b: {expression} if a.dtype == 'f4' else mm(a, b);"
        "exec(sys.argv[2])"
    )
    return shlex.join([sys.executable, "-c", patch])
