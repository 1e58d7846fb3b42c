"""`make test-unit` relies on the `worker` marker, so a test that lacks it must fail."""

import pytest

import gemmlab
from conftest import SHORT_RUN_PARAMETERS


def test_unmarked_test_cannot_start_a_worker(tmp_path):
    with pytest.raises(pytest.fail.Exception, match=r"needs @pytest\.mark\.worker"):
        gemmlab.run_study(
            "matmul", out=tmp_path, backends="numpy", shapes=8, **SHORT_RUN_PARAMETERS
        )
