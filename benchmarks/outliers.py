"""Estimate false-positive and detection rates of outliers on simulated fleets of four dtypes."""

import numpy as np

from gemmlab.params.comparison import Criteria
from gemmlab.stats.drift import compute_outlier_threshold

DTYPE_COUNT, FLEET_COUNT = 4, 4000


def main() -> None:
    rng = np.random.default_rng(0)
    print("nodes spread  false  found at 1.3x, 1.5x, 2x the time")
    for node_count in (3, 4, 8, 16, 64):
        for spread in (0.02, 0.05, 0.12):
            detection_rates = []
            for slowdown, fleet_count in ((1, FLEET_COUNT), (1.3, 300), (1.5, 300), (2, 300)):
                fleets = rng.normal(0, spread, (fleet_count, DTYPE_COUNT, node_count))
                fleets[..., 0] -= np.log(slowdown)
                limits = np.apply_along_axis(
                    compute_outlier_threshold, 2, fleets, Criteria().drift, DTYPE_COUNT * node_count
                )
                is_outlier = np.median(fleets, 2, keepdims=True) - fleets > limits[..., None]
                detection_rates.append(
                    (is_outlier if slowdown == 1 else is_outlier[..., :1]).any((1, 2)).mean()
                )
            print(
                f"{node_count:5} {spread:6.0%} {detection_rates[0]:6.2%}",
                *(f"{rate:5.0%}" for rate in detection_rates[1:]),
            )


if __name__ == "__main__":
    main()
