"""The import contracts cover every study, including one that is added later."""

import tomllib
from pathlib import Path

from gemmlab.studies import STUDIES


def test_independence_contract_lists_every_study():
    pyproject = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())
    contracts = pyproject["tool"]["importlinter"]["contracts"]
    (contract,) = (contract for contract in contracts if contract["type"] == "independence")
    assert set(contract["modules"]) == {f"gemmlab.studies.{study}" for study in STUDIES}
