from gemmlab.engine import grid
from gemmlab.engine.plan import get_worker_key
from gemmlab.engine.schedule import (
    GIB,
    WORKER_BYTES,
    MemoryLimits,
    estimate_peak_bytes,
    schedule_batches,
    skip_if_too_large,
)
from gemmlab.params.schema import Params


def create_plan(**parameters):
    return grid.plan_matmul_grid(Params(**{"devices": "cpu", **parameters}))


def describe_pairs(pairs):
    """Return the set of (axis, subject value, baseline value) of `pairs`."""
    return {
        (pair.axis, pair.subject.labels[pair.axis], pair.baseline.labels[pair.axis])
        for pair in pairs
    }


def test_unsupported_axis_does_not_multiply_backend_specs():
    plan = create_plan(backends="tensorflow,numpy", onednn="on,off", modes="graph,xla")
    assert [spec.setup.backend for spec in plan.items] == ["tensorflow"] * 4 + ["numpy"]
    (pair,) = (
        candidate_pair
        for candidate_pair in plan.iter_pairs(plan.items)
        if candidate_pair.subject.setup.backend == "numpy"
    )
    assert (pair.axis, pair.baseline.setup.onednn, pair.baseline.case.mode) == (
        "backend",
        "on",
        "graph",
    )


def test_baseline_is_first_unskipped_value():
    plan = create_plan(dtypes="tf32,f32,f64,f16")
    unskipped = [spec for spec in plan.items if not spec.skip_reason]
    assert describe_pairs(plan.iter_pairs(unskipped)) == {
        ("dtype", "f64", "f32"),
        ("dtype", "f16", "f32"),
    }


def test_gpu_is_compared_with_cpu_despite_different_cache_and_threads():
    plan = create_plan(devices="cpu,gpu", threads="2,1")
    assert describe_pairs(plan.iter_pairs(plan.items)) == {
        ("device", "gpu", "cpu"),
        ("threads", "1", "2"),
    }


def test_tf32_has_separate_setup_but_same_worker_key():
    f32, tf32 = (spec.setup for spec in create_plan(devices="gpu", dtypes="f32,tf32").items)
    assert (f32.tf32, tf32.tf32) == (False, True)
    assert get_worker_key(f32) == get_worker_key(tf32)


def test_env_that_contradicts_axis_is_skipped():
    on, off = create_plan(onednn="on,off", envs={"raw": {"TF_DISABLE_MKL": 1}}).items
    assert "contradicts onednn: on" in on.skip_reason
    assert not off.skip_reason


def test_ids_do_not_depend_on_launch_command_or_seed():
    first, second = (
        create_plan(installs={"a": command}, seed=seed).items[0]
        for seed, command in enumerate(["p", "/q"])
    )
    assert first.key == second.key


def test_setups_split_across_stages_share_baseline():
    plan = create_plan(envs={name: {} for name in "abcdefg"}, shapes="8,64")
    stages = schedule_batches(plan, plan.items, MemoryLimits(6 * WORKER_BYTES))
    batches = [batch for stage in stages for batch in stage]
    assert {spec for batch in batches for spec in batch} == set(plan.items)
    assert all(batch[0].setup.env == "a" for batch in batches)
    assert [len({x.setup for batch in stage for x in batch}) for stage in stages] == [3, 3, 3]


def test_cases_split_across_batches_share_baseline():
    plan = create_plan(shapes=4096, dtypes="f32,f64,i32,i64,f16,bf16")
    ((*batches,),) = schedule_batches(plan, plan.items, MemoryLimits(3 * GIB))
    assert len(batches) > 1
    assert all(
        estimate_peak_bytes(batch) <= 3 * GIB and batch[0].case.dtype == "f32" for batch in batches
    )


def test_resume_schedules_missing_result_with_baseline():
    plan = create_plan(shapes="8,64", dtypes="f32,f64")
    assert schedule_batches(plan, plan.items[-1:], MemoryLimits(8 * GIB)) == [[plan.items[-2:]]]


def test_adjacent_sweep_shapes_are_interleaved():
    plan = create_plan(shapes=[{"from": 1000, "to": 1100, "step": 4}, 2048])
    assert [
        len(batch) for batch in schedule_batches(plan, plan.items, MemoryLimits(8 * GIB))[0]
    ] == [26, 1]


def test_case_exceeding_gpu_memory_is_skipped_with_required_size():
    (spec,) = create_plan(shapes=20000, devices="gpu").items
    assert (
        "GiB of GPU memory" in skip_if_too_large(spec, MemoryLimits(99 * GIB, 4 * GIB)).skip_reason
    )
    assert not skip_if_too_large(spec, MemoryLimits(99 * GIB, 40 * GIB)).skip_reason


def test_default_cache_value_is_compared():
    plan = create_plan(backends="tensorflow,numpy", cache="default,cold")
    axes = [pair.axis for pair in plan.iter_pairs(plan.items)]
    assert sorted(axes) == ["backend", "backend", "cache", "cache"]
