"""Print the precision study's main figures: errors, bf16 bias, and the cost of reproducibility."""

import tempfile
from typing import Any

import gemmlab

REPORTED_CODES = (
    "accuracy",
    "biased-rounding",
    "subnormals-flushed",
    "bits-differ",
    "recipe",
    "no-recipe",
)


def print_findings(title: str, **params: Any) -> None:
    """Run the precision study with `params`, and print `title` and its main findings."""
    with tempfile.TemporaryDirectory() as output_directory:
        run = gemmlab.run_study("precision", out=output_directory, devices="cpu", **params)
    print(title)
    for finding in run.findings[run.findings["code"].isin(REPORTED_CODES)].itertuples():
        print(f"  {finding.message}")
    for reason in run.results["reason"][run.results["status"] != "ok"].unique():
        print(f"  Not measured: {reason}")


if __name__ == "__main__":
    print_findings(
        "Errors",
        parts="accuracy,arithmetic",
        values="normal,subnormal",
        depths=[1024, 8192],
        onednn="default",
    )
    print_findings(
        "oneMKL on Intel and AMD",
        params="reproducibility",
        backends="mkl",
        shapes=300,
        budget=0.5,
    )
