"""Compare each CPU backend's time when interleaved with the others to its time in isolation."""

from statistics import median

from shared import run_matmul_study

BACKENDS = ["tensorflow", "numpy", "mkl", "torch"]
SIZES = [48, 300, 700, 1200]
#: The two times come from separate runs, whose drift exceeds the effect being measured.
REPEATS = 7


def measure_times(backends: list[str]) -> dict[tuple[str, int], float]:
    """Return the seconds per call, by (backend, size), from one run that interleaves `backends`."""
    results = run_matmul_study(backends=backends, shapes=SIZES, budget=0.3)[0].results
    return {(row.backend, row.n): row.seconds for row in results.itertuples() if row.status == "ok"}


if __name__ == "__main__":
    ratios: dict[tuple[str, int], list[float]] = {}
    for _ in range(REPEATS):
        interleaved_times = measure_times(BACKENDS)
        for backend in BACKENDS:
            for key, isolated_seconds in measure_times([backend]).items():
                ratios.setdefault(key, []).append(interleaved_times[key] / isolated_seconds)
    print(f"Time when interleaved over time alone, median of {REPEATS}")
    for backend in dict.fromkeys(backend for backend, _ in ratios):
        print(f"  {backend}: " + ", ".join(f"{n}: {median(ratios[backend, n]):.2f}" for n in SIZES))
