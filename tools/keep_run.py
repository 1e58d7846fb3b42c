"""Copy a run's data for publishing, without its host name, local paths or secrets.

Usage: keep_run.py RUN results/reference/NAME
"""

import json
import re
import sys
from pathlib import Path
from typing import Any

from gemmlab import load
from gemmlab.params.redaction import create_redactor
from gemmlab.store.journal import read_records
from gemmlab.store.legacy_secrets import LegacyFilter, recompute_setup_ids

_LOCAL_PATH = re.compile(r"(?<![\w:/.)])/(?:[^\s/:'\"]+/)+")


def strip_local_paths(value: Any) -> Any:
    """Return the JSON `value` without the directories of absolute paths and without `uuid` keys."""
    if isinstance(value, dict):
        return {
            strip_local_paths(key): strip_local_paths(item)
            for key, item in value.items()
            if key != "uuid"
        }
    if isinstance(value, list):
        return list(map(strip_local_paths, value))
    return _LOCAL_PATH.sub("", value) if isinstance(value, str) else value


def export_run(source: Path, target: Path) -> None:
    """Write a redacted copy of the run directory `source` to `target`, with its CSV tables."""
    (target / "records").mkdir(parents=True)
    stored_info = json.loads((source / "run.json").read_text())
    info = strip_local_paths(LegacyFilter(stored_info).mask_info())
    info["machine"]["host"] = target.name
    (target / "run.json").write_text(json.dumps(info, indent=1) + "\n")
    for journal in source.glob("records/*.jsonl"):
        records = list(filter(None, read_records(journal, stored_info)))
        if LegacyFilter(
            stored_info
        ).is_needed:  # A legacy id is a fast hash of the cleartext secret.
            records = recompute_setup_ids(records)
        # An earlier release may have stored an error that quotes one of the user's variables.
        records = create_redactor().redact_data(records)
        lines = (json.dumps(strip_local_paths(record)) + "\n" for record in records)
        (target / "records" / journal.name).write_text("".join(lines))
    load(target).write_tables(target)


if __name__ == "__main__":
    export_run(*map(Path, sys.argv[1:]))
