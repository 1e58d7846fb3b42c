"""Resolve the device aliases `default` and `gpu:all`."""

from contextlib import suppress

from gemmlab.engine import nvml
from gemmlab.engine.plan import Plan, get_worker_key
from gemmlab.engine.pool import WorkerPool
from gemmlab.engine.worker_client import WorkerError
from gemmlab.params.schema import ALL_GPUS, Params
from gemmlab.worker.backends.registry import BACKENDS


def expand_device_aliases[P: Params](params: P, gpu_count: int) -> P:
    """Return `params` with explicit device names, for a machine with `gpu_count` GPUs."""
    gpu_names = ["gpu", *(f"gpu:{index}" for index in range(1, gpu_count))][:gpu_count]
    aliases = {"default": ["cpu", *gpu_names[:1]], ALL_GPUS: gpu_names}
    requested = params.requested_devices or params.devices
    # If no device remains, plan a GPU anyway so that its skipped results report its absence.
    devices = [device for name in requested for device in aliases.get(name, [name])] or ["gpu"]
    return params.copy_with_devices(list(dict.fromkeys(devices)), requested, gpu_count)


def resolve_devices[P: Params](params: P, plan: Plan, pool: WorkerPool, max_workers: int) -> P:
    """Return `params` with device aliases expanded to the GPUs that the installs detect.

    Only an install detects ROCm or plug-in GPUs. The query uses workers that `plan` needs anyway.
    """
    if params.requested_devices == ["cpu"] or (
        params.gpu_count and ALL_GPUS not in params.requested_devices
    ):
        return params
    specs = [x for x in plan.items if not x.skip_reason or x.setup.on_gpu]
    gpu_capable_setups = [
        x.setup for x in reversed(specs) if "gpu" in BACKENDS[x.setup.backend].devices
    ]
    if not gpu_capable_setups:
        return params
    # Start the other workers concurrently, except those of probes, which need all the memory.
    setups_by_worker = {
        get_worker_key(x.setup): x.setup
        for x in specs
        if not x.resource_estimate and not x.skip_reason
    }
    pool.start(list(setups_by_worker.values())[:max_workers])
    # Keep a GPU that only the driver detects, so that its results show that it is unused.
    gpu_counts = [min(1, nvml.count_visible_gpus())]
    for setup in {(x.install, x.backend): x for x in gpu_capable_setups}.values():
        if pool.count_workers_with([setup]) > max_workers:
            pool.keep_only([setup])
        with suppress(WorkerError):  # The setup's results report the error.
            gpu_counts.append(
                pool.send_request(setup, "count_gpus", {}, "probe", terminate_child=True)
            )
    return expand_device_aliases(params, max(gpu_counts))
