"""Truncate a workload to the shapes that account for most of its work."""

from collections.abc import Callable

from gemmlab.engine.plan import Plan
from gemmlab.engine.progress import estimate_measurement_seconds
from gemmlab.params.parsing import MAX_RESULTS
from gemmlab.params.schema import Params
from gemmlab.params.workload import WorkloadParams, compute_work_by_shape, truncate_workload


def truncate_to_budget[P: Params](params: P, create_plan: Callable[[P], Plan]) -> P:
    """Return `params` with only the heaviest shapes that fit `workload_budget`, at least one.

    Shapes without weights are not a workload, and are all kept.
    """
    if not (isinstance(params, WorkloadParams) and params.weights):
        return params
    parameters, shapes = params.model_dump(), {str(shape): shape for shape in params.shapes}
    work, kept_shapes, seconds, result_count = (
        compute_work_by_shape(parameters),
        list[str](),
        0.0,
        0,
    )
    for name in work:
        specs = create_plan(params.model_copy(update={"shapes": [shapes[name]]})).items
        seconds += estimate_measurement_seconds(
            [x for x in specs if not x.skip_reason], params.budget
        )
        result_count += len(specs)
        if kept_shapes and (seconds > params.workload_budget or result_count > MAX_RESULTS):
            update = truncate_workload(parameters, work, kept_shapes) | {
                "shapes": [shapes[x] for x in kept_shapes]
            }
            return params.model_copy(update=update)
        kept_shapes.append(name)
    return params
