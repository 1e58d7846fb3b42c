"""Pure numeric functions: confidence intervals, verdicts and peak throughput."""
