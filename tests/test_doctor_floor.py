"""`gemmlab doctor` does not report a missed throughput floor from small shapes alone."""

import pytest

from conftest import SHORT_RUN_PARAMETERS
from gemmlab.commands.doctor import diagnose_installs

pytestmark = pytest.mark.worker


def test_missed_floor_is_measured_at_large_shapes(tmp_path):
    parameters = {
        **SHORT_RUN_PARAMETERS,
        "shapes": 1,
        "dtypes": "f32",
        "modes": "eager",
        "onednn": "default",
    }
    # 1-square has 2 FLOPs, so it would need a call of 2 ns to reach this floor.
    runs = diagnose_installs([], parameters.items(), tmp_path / "run", "f32=1")
    assert {x.case.shape.n for x in runs.assessments[0].timed_results} >= {1, 1024, 2048}
    assert "below-floor" not in set(runs.findings.code)
