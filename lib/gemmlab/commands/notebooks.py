"""Execute notebooks with papermill, in a shared kernel where that is safe."""

import logging
import os
import sys
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Any, Self

from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import AsyncKernelManager
from jupyter_core.utils import run_sync

from gemmlab import package_data
from gemmlab.errors import GemmlabError, ResumeRefusedError
from gemmlab.params.notebook import CLI_PARAMETERS_VARIABLE
from gemmlab.params.redaction import create_redactor
from gemmlab.params.secrets import is_masked
from gemmlab.worker.spec import Setup

#: Imports from a cluster's file system can take minutes.
_START_TIMEOUT_SECONDS = 300
#: A socket's whole path must fit in about 100 bytes.
_MAX_TMPDIR_LENGTH = 70
_SHARE_WORKERS_CODE = "import gemmlab.runner; gemmlab.runner.share_workers({!r})"
_RESET_NAMESPACE_CODE = "get_ipython().reset(new_session=True)"


class _CurrentPythonKernel(AsyncKernelManager):
    """A kernel that runs `sys.executable`. The `python3` kernel may be another environment's."""

    def __init__(self) -> None:
        fits = len(os.fsencode(tempfile.gettempdir())) <= _MAX_TMPDIR_LENGTH
        self._socket_directory = tempfile.TemporaryDirectory(
            prefix="gemmlab-", dir=None if fits else "/tmp"
        )
        directory = self._socket_directory.name
        super().__init__(
            transport="ipc", ip=f"{directory}/k", connection_file=f"{directory}/kernel.json"
        )
        self._log = tempfile.TemporaryFile("a+", errors="replace")  # noqa: SIM115 (see `close`)
        self._clients: list[Any] = []
        run_sync(self.start_kernel)(stderr=self._log)
        self._blocking_client = self.blocking_client()
        self._blocking_client.start_channels(iopub=False, stdin=False, hb=False, control=False)

    @property
    def kernel_spec(self) -> KernelSpec:
        # -P: a stray `pandas.py` in the working directory must not be imported.
        arguments = [
            "-P",
            "-m",
            "ipykernel_launcher",
            "-f",
            "{connection_file}",
            "--log-level=CRITICAL",
        ]
        history_option = (
            "--HistoryManager.enabled=False"  # SQLite can hang on a shared home directory.
        )
        return KernelSpec(argv=[sys.executable, *arguments, history_option], language="python")

    def client(self, **options: Any) -> Any:
        """Create a client and track it: papermill opens one per notebook and never closes it."""
        self._clients.append(super().client(**options))
        return self._clients[-1]

    def submit_code(self, code: str) -> None:
        """Queue `code` to run before the next notebook, without waiting."""
        self._blocking_client.execute(code, silent=True, stop_on_error=False)

    def read_last_log_line(self) -> str:
        self._log.seek(0)
        return create_redactor().redact_message(self._log.read()).strip().rpartition("\n")[2]

    def close(self) -> None:
        with suppress(RuntimeError):  # The kernel may die after the check.
            if run_sync(self.is_alive)():
                run_sync(self.shutdown_kernel)()
        for client in (self._blocking_client, *self._clients):
            client.stop_channels()
        run_sync(self.cleanup_resources)()
        self._log.close()
        self._socket_directory.cleanup()


def _run_papermill(
    kernel: _CurrentPythonKernel, name: str, directory: Path, parameters: dict[str, Any]
) -> None:
    """Execute the notebook `name` in `kernel`, and convert its errors to gemmlab's."""
    # The kernel starts while these are imported.
    import papermill
    from nbclient.exceptions import DeadKernelError

    source, target = (
        # papermill reads braces in a path as fields to fill in.
        str(path).replace("{", "{{").replace("}", "}}")
        for path in (package_data.find_notebook(name), directory / f"{name}.ipynb")
    )
    # After an interrupt, asyncio logs a traceback for the task that awaited the kernel.
    for library in ("papermill", "asyncio"):
        logging.getLogger(library).setLevel(logging.CRITICAL)
    try:
        papermill.execute_notebook(
            source,
            target,
            {**parameters, CLI_PARAMETERS_VARIABLE: parameters},
            kernel_name="python3",
            language="python",
            progress_bar=False,
            request_save_on_cell_execute=False,
            start_timeout=_START_TIMEOUT_SECONDS,
            km=kernel,
        )
    except RuntimeError as error:
        failure = "died" if isinstance(error, DeadKernelError) else f"did not start ({error})"
        message = f"the kernel of the {name} notebook {failure}: {kernel.read_last_log_line()}"
        raise GemmlabError(message.removesuffix(": ")) from None
    except papermill.PapermillExecutionError as error:
        if error.ename == "KeyboardInterrupt":
            raise KeyboardInterrupt from None
        if error.ename == ResumeRefusedError.__name__:
            raise ResumeRefusedError(error.evalue) from None
        is_gemmlab_error = error.ename in ("GemmlabError", "InputError")
        message = create_redactor().redact_message(error.evalue)
        cause = f"{name}.ipynb stopped with {error.ename}: {message}"
        raise GemmlabError(error.evalue if is_gemmlab_error else cause) from None


def _is_shipped(name: str) -> bool:
    """Return whether the notebook `name` is identical to the shipped one."""
    path = package_data.find_notebook(name)
    return path.read_bytes() == (package_data.NOTEBOOKS / path.name).read_bytes()


class NotebookExecutor:
    """Executes notebooks. Shipped ones share a kernel and its workers, with fresh namespaces.

    A modified notebook may change any state of its process, so it gets a separate kernel.
    """

    def __init__(self, preload_setups: Mapping[str, Iterable[Setup]] | None = None) -> None:
        """`preload_setups` maps each study, in run order, to the setups to import in advance."""
        # Only the study itself can resolve a masked variable.
        self._preload_setups = {
            study: [x.to_json() for x in setups if not any(is_masked(y) for _, y in x.variables)]
            for study, setups in (preload_setups or {}).items()
        }
        self._kernel: _CurrentPythonKernel | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_kernel()

    def _stop_kernel(self) -> None:
        kernel, self._kernel = self._kernel, None
        if kernel:
            kernel.close()

    def start_kernel(self, name: str) -> None:
        """Start the shared kernel if the notebook `name` can use it, without waiting."""
        if not self._kernel and _is_shipped(name):
            self._kernel = _CurrentPythonKernel()
            # A modified notebook stops this kernel, so preloading later studies would be wasted.
            preload_setups = {
                x: self._preload_setups[x] for x in takewhile(_is_shipped, self._preload_setups)
            }
            self._kernel.submit_code(_SHARE_WORKERS_CODE.format(preload_setups))

    def execute(self, name: str, directory: Path, parameters: dict[str, Any]) -> None:
        """Execute the notebook `name`, and write it to `directory`.

        A normal return does not prove success: the caller must check the run's records.
        """
        can_share_kernel, reusable = _is_shipped(name), False
        if self._kernel and not (can_share_kernel and run_sync(self._kernel.is_alive)()):
            self._stop_kernel()
        try:
            self.start_kernel(name)
            self._kernel = self._kernel or _CurrentPythonKernel()
            _run_papermill(self._kernel, name, directory, parameters)
            self._kernel.submit_code(_RESET_NAMESPACE_CODE)
            reusable = can_share_kernel
        finally:
            self._preload_setups.pop(name, None)
            if not reusable:
                self._stop_kernel()
