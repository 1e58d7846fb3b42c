"""Restore the values of a stored submission's secret references when it is resumed."""

import os
from typing import Any

from gemmlab.params.launch_commands import REFERENCE
from gemmlab.params.redaction import VARIABLE_PREFIX, map_strings
from gemmlab.params.secrets import SECRET_KEYS, list_references, reveal_nested_secrets
from gemmlab.store.secret_hashes import compute_hash, match_references, matches_hash
from gemmlab.studies.request import Request


def _dump_parameters(request: Request) -> dict[str, Any]:
    return {study: request.build_params(study).model_dump(mode="json") for study in request.studies}


def _select_secret_keys(request: Request) -> dict[str, Any]:
    return {
        x: request.build_params(x).model_dump(include=set(SECRET_KEYS)) for x in request.studies
    }


def _reveal_available(text: str) -> str:
    """Return `text` with each reference replaced by its value, if this process has it."""
    return REFERENCE.sub(lambda match: os.environ.get(VARIABLE_PREFIX + match[1], match[0]), text)


def compute_request_hash(request: Request) -> str:
    """Return a hash of the secret parameters of `request`, or "" if it has no references.

    Raise `InputError` if a reference has no value.
    """
    selected = _select_secret_keys(request)
    return compute_hash(reveal_nested_secrets(selected)) if list_references(str(selected)) else ""


def adopt_secrets(stored: Request, given: Request, stored_hash: str) -> bool:
    """Return whether `given` equals `stored`; if so, export the values that `stored` references.

    The stored references are kept, because a job that is still queued depends on them.
    """
    if stored.studies != given.studies or (
        stored_hash
        and not matches_hash(reveal_nested_secrets(_select_secret_keys(given)), stored_hash)
    ):
        return False
    expected = map_strings(_dump_parameters(stored), _reveal_available)
    variables = match_references(expected, reveal_nested_secrets(_dump_parameters(given)))
    os.environ.update(variables or {})
    return variables is not None
