"""User-facing errors. They are shown without a traceback, both in a shell and in a notebook."""

from pathlib import Path


class GemmlabError(Exception):
    """Base class of user-facing errors. Raised directly if a run cannot finish."""

    exit_status = 1

    def _render_traceback_(self) -> list[str]:
        return [f"gemmlab: {self}"]


class InputError(GemmlabError, ValueError):
    """A parameter, file or directory is invalid."""

    exit_status = 2


class ResumeRefusedError(InputError):
    """A study found that its input has changed since the run started, and measured nothing."""


class FailurePolicyError(GemmlabError):
    """A finding or a verdict matched `--fail-on`."""

    exit_status = 3


class IncompleteRunError(GemmlabError):
    """A study could not finish. Its partial results are in `run_directory`."""

    def __init__(self, message: str, run_directory: Path) -> None:
        super().__init__(message)
        self.run_directory = run_directory
