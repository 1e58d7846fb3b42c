"""Edited copies of a real run that simulate other nodes, GPUs and failures."""

import json
import shutil

from gemmlab.records import Diagnostics, Status
from gemmlab.stats.ratios import Estimate
from gemmlab.store.journal import JournalReader, to_record


def copy_edited_run(source, target, edit=None, info=None, **machine):
    """Copy the run at `source` to `target`, apply `edit` to each result, and return `target`.

    `edit` mutates a `Result` or returns a list of replacements. `info` and `machine` override
    fields of run.json.
    """
    shutil.copytree(source, target)
    run_info = json.loads((target / "run.json").read_text())
    run_info["machine"].update(machine)
    for backends in run_info["installs"].values():
        for worker_metadata in backends.values():
            worker_metadata["allowed_cpus"] = run_info["machine"]["allowed_cpus"]
    for journal in target.glob("records/*.jsonl"):
        records = []
        for record in map(json.loads, journal.read_text().splitlines()):
            if record["kind"] == "result" and edit:
                result = JournalReader().parse_result(record)
                replacements = edit(result)
                records += [
                    to_record(new_result)
                    for new_result in ([result] if replacements is None else replacements)
                ]
            elif record["kind"] != "load":  # Background load is not reproducible.
                records.append(record)
        journal.write_text("".join(json.dumps(record) + "\n" for record in records))
        run_info["records"][journal.stem] = len(records)
    (target / "run.json").write_text(json.dumps({**run_info, **(info or {})}))
    return target


def create_slowdown_edit(factor, predicate=lambda result: True):
    """Return an edit that multiplies the time of results matching `predicate` by `factor`."""

    def edit(result):
        if result.timing and predicate(result):
            result.timing = Estimate(*(factor * x for x in result.timing))

    return edit


def create_diagnostics_edit(predicate=lambda result: True, status="ok", reason="", **diagnostics):
    """Return an edit that sets the status and diagnostics of results matching `predicate`."""

    def edit(result):
        if predicate(result):
            result.status, result.reason = Status(status), reason
            result.evidence = Diagnostics.from_dict({**result.evidence.as_dict(), **diagnostics})

    return edit


def set_deterministic_timing(result):
    """Set the timing of `result` from its FLOP count, so that it is independent of system load."""
    seconds = 1e-5 + result.case.flops / 1e10
    result.timing = Estimate(seconds, seconds / 1.03, seconds * 1.03)
