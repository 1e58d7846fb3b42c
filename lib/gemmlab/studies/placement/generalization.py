"""Measure a setup that was faster at the planned shapes on more shapes, before recommending it."""

from dataclasses import replace

from gemmlab.engine.plan import MeasurementSpec, Plan
from gemmlab.engine.session import Session
from gemmlab.params.schema import Params
from gemmlab.records import Comparison
from gemmlab.worker.spec import Shape

#: The faster of two kernel libraries can change with the size, up to sizes that exceed the caches.
_SQUARE_SIZES = (128, 1024, 2048)


def measure_more_shapes(session: Session[Params], comparison: Comparison) -> None:
    """Compare the two setups of `comparison`, in its dtype and mode, at `_SQUARE_SIZES`."""
    results = comparison.baseline, comparison.subject
    specs = [
        MeasurementSpec(
            replace(result.case, shape=Shape.from_sizes(size, size, size)),
            result.setup,
            purpose=result.purpose,
        )
        for size in _SQUARE_SIZES
        for result in results
    ]
    session.measure(
        Plan(specs, {comparison.axis: [result.get_label(comparison.axis) for result in results]})
    )
