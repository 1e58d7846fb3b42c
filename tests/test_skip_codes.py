"""A skipped result has an error code, and only an absent library counts as not installed."""

import venv

import pytest

from gemmlab.engine.pool import WorkerPool
from gemmlab.engine.worker_client import WorkerError
from gemmlab.worker import devices
from gemmlab.worker.spec import Setup


@pytest.mark.worker
@pytest.mark.parametrize(
    ("is_installed", "error_code", "status"),
    [(False, "not-installed", "skipped"), (True, "broken", "failed")],
)
def test_library_with_missing_dependency_is_broken_not_absent(
    tmp_path, is_installed, error_code, status
):
    venv.create(tmp_path)
    if is_installed:
        (next(tmp_path.glob("lib/*/site-packages")) / "torch.py").write_text("import numpy")
    with (
        WorkerPool({"default": f"{tmp_path}/bin/python"}, 60) as pool,
        pytest.raises(WorkerError) as error,
    ):
        pool.describe(Setup(backend="torch"))
    assert (error.value.fault, error.value.fault.status) == (error_code, status)


def test_missing_gpu_and_invalid_index_have_different_codes():
    assert [devices.create_missing_gpu_error("x", 1, count).code for count in (0, 1)] == [
        "no-gpu",
        "unsupported",
    ]
