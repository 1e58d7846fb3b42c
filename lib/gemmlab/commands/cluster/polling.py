"""Poll a submission's jobs until each has ended or been cancelled."""

import json
import time
from collections import Counter
from contextlib import suppress

from gemmlab import formatting
from gemmlab.commands.cluster import job, slurm
from gemmlab.commands.terminal import ProgressDisplay
from gemmlab.engine.progress import ProgressUpdate
from gemmlab.formatting import strip_control_characters
from gemmlab.store.run_directory import PROGRESS_FILE
from gemmlab.store.submission import Submission

#: The controller serves the whole site, so the poll interval grows with the elapsed time.
_MIN_POLL_SECONDS, _MAX_POLL_SECONDS, _POLL_BACKOFF_FRACTION = 1.0, 20.0, 0.05
#: Long enough for the controller to restart.
_CONTROLLER_TIMEOUT_SECONDS = 300.0


def _explain_start_failure(
    info: slurm.JobInfo, node: slurm.NodeInfo | None, is_overdue: bool
) -> str:
    """Return why a pending job should be cancelled, or "" to keep waiting."""
    if node and node.problem:
        return f"its job never started: {node.problem}"
    return f"its job did not start in time (Slurm's reason: {info.reason})" if is_overdue else ""


def _poll_jobs(submission: Submission, active_nodes: list[str], is_overdue: bool) -> dict[str, str]:
    """Record the jobs that ended or cannot start, and return node -> state for the others."""
    jobs, states = slurm.query_jobs(submission.job_name), {}
    nodes = slurm.query_nodes() if any(x.state == "PENDING" for x in jobs.values()) else {}
    for name in active_nodes:
        node = submission.nodes[name]
        info = jobs.get(node.job)
        if info is None or info.has_ended:
            node.problem = node.problem or job.describe_failure(
                submission, name, info.state if info else ""
            )
        elif info.state != "PENDING":
            states[name] = "running"
        elif problem := _explain_start_failure(info, nodes.get(name), is_overdue):
            slurm.cancel_jobs(submission.job_name, [node.job])
            node.problem = problem
        else:
            states[name] = f"queued ({info.reason})".removesuffix(" (None)")
    return states


def _format_progress(submission: Submission, states: dict[str, str]) -> str:
    ended = [node for name, node in submission.nodes.items() if name not in states]
    counts = Counter("failed" if node.problem else "done" for node in ended)
    counts.update(states.values())
    text = ", ".join(f"{count} {state}" for state, count in counts.items())
    text = f"{formatting.format_count(len(submission.nodes), 'node')}: {text}"
    for name in [name for name, state in states.items() if state == "running"][-1:]:
        with suppress(OSError, ValueError):
            status = ProgressUpdate(
                **json.loads((submission.path / name / PROGRESS_FILE).read_bytes())
            )
            text += f". {name} is at {status.study}, {status.done} of {status.total}"
    return strip_control_characters(text)


def wait_for_jobs(submission: Submission, active_nodes: list[str], start_timeout: float) -> None:
    """Wait for the jobs of `active_nodes`. Cancel any queued after `start_timeout` seconds."""
    start_time, failing_since = time.monotonic(), None
    with ProgressDisplay() as display:
        while active_nodes:
            try:
                states = _poll_jobs(
                    submission, active_nodes, time.monotonic() - start_time > start_timeout
                )
            except slurm.SlurmError as error:
                # Count from the first failure: this process may have been suspended since the last
                # successful poll.
                failing_since = failing_since or time.monotonic()
                if time.monotonic() - failing_since > _CONTROLLER_TIMEOUT_SECONDS:
                    raise
                display.show_text(strip_control_characters(f"waiting for Slurm: {error}"))
            else:
                failing_since, total = None, len(submission.nodes)
                if len(states) < len(active_nodes):
                    submission.save()
                active_nodes = list(states)
                display.show_text(_format_progress(submission, states), total - len(states), total)
            if active_nodes:
                interval = _POLL_BACKOFF_FRACTION * (time.monotonic() - start_time)
                time.sleep(min(_MAX_POLL_SECONDS, max(_MIN_POLL_SECONDS, interval)))
