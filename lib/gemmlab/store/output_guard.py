"""Validate every output path that a user supplies, so that no data is overwritten."""

import fcntl
import os
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from gemmlab.errors import InputError

#: The same limit as in Linux.
_MAX_SYMLINK_DEPTH = 40


@dataclass(frozen=True)
class Output:
    """A file or directory to write, and the rule for replacing existing content."""

    path: Path
    #: Completes the error message "PATH exists and is not ...".
    description: str
    #: Whether gemmlab wrote an existing file as an output of this kind.
    is_replaceable: Callable[[Path], bool]
    #: For a directory, the relative paths of the files to write in it. None for a file.
    members: Collection[str] | None = None
    create_parents: bool = True


def get_descriptor(path: Path) -> int | None:
    """Return the file descriptor that `path` names, such as 1 for `/dev/stdout`, or None."""
    for _ in range(_MAX_SYMLINK_DEPTH):
        if path.name.isdecimal() and path.parent.resolve() == Path("/dev/fd").resolve():
            return int(path.name)
        if not path.is_symlink():
            break
        path = path.parent / path.readlink()
    return None


def is_stdout(path: Path) -> bool:
    return get_descriptor(path) == 1


def is_stream(path: Path) -> bool:
    """Return whether writing to `path` appends to a stream, and so replaces nothing."""
    return get_descriptor(path) is not None or path.is_char_device() or path.is_fifo()


def check_output(output: Output, reserved_paths: Iterable[Path] = ()) -> None:
    """Raise `InputError` unless `output` can be written without loss of data. Writes nothing.

    `reserved_paths` are the command's inputs and its other outputs.
    """
    try:
        if output.members is None:
            _check_file(output)
        else:
            _check_directory(output, output.members)
        _check_overlap(output.path, reserved_paths)
    except OSError as error:
        raise InputError(f"cannot write {output.path}: {error.strerror}") from None


def _check_file(output: Output) -> None:
    path = output.path
    if (descriptor := get_descriptor(path)) is not None:
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            raise InputError(f"cannot write {path}: file descriptor {descriptor} is read-only")
        return
    target = path.resolve()
    if target.is_dir():
        raise InputError(f"cannot write {path}: it is a directory")
    if target.exists() and not is_stream(target):
        # An empty file, as from mktemp, has no data to lose.
        _check_replaceable(output, path, target.is_file() and target.stat().st_size == 0)
    _check_permission(output, target)


def _check_directory(output: Output, members: Iterable[str]) -> None:
    target = output.path.resolve()
    if target.exists() and not target.is_dir():
        raise InputError(f"cannot write {output.path}: it is not a directory")
    for name in members:
        if os.path.lexists(target / name):
            _check_replaceable(output, output.path / name)
        else:
            _check_permission(output, target / name)
    _check_permission(output, target)


def _check_replaceable(output: Output, path: Path, is_empty: bool = False) -> None:
    target = path.parent.resolve() / path.name
    if not (is_empty or (target.is_file() and output.is_replaceable(target))):
        raise InputError(
            f"{path} exists and is not {output.description}; choose another path, or move it"
        )


def _check_permission(output: Output, target: Path) -> None:
    """Check `target`, or else the directory in which it would be created."""
    for nearest in (target, *target.parents):
        try:
            nearest.stat()  # Raises for a symlink loop, or for a path below a regular file.
            break
        except FileNotFoundError:
            if nearest != target and not output.create_parents:
                raise InputError(f"cannot write {output.path}: no directory {nearest}") from None
    if not os.access(nearest, os.W_OK):
        raise InputError(f"cannot write {output.path}: {nearest} is not writable")


def _check_overlap(path: Path, reserved_paths: Iterable[Path]) -> None:
    if path.is_char_device():  # A terminal or /dev/null can have many writers.
        return
    target = path.resolve()
    for reserved in reserved_paths:
        if target.is_relative_to(other := reserved.resolve()) or other.is_relative_to(target):
            raise InputError(
                f"cannot write {path}: it conflicts with {reserved}, which gemmlab also uses"
            )
