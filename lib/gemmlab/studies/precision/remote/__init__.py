"""Worker-side code of the precision study, which runs in the install under test."""

from __future__ import annotations

import platform
import shutil

EMULATOR = "qemu-x86_64"


def get_emulation_error(backend: object = None) -> str:
    """Return why this process cannot emulate another x86 CPU, or "" if it can."""
    if platform.machine() != "x86_64":
        return f"emulation needs an x86-64 host, and this is {platform.machine()}"
    if not shutil.which(EMULATOR):
        return f"{EMULATOR} is not on the PATH; Debian's package qemu-user has it"
    return ""
