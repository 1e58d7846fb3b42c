"""Detect a changed secret on resume, without storing the secret."""

import hashlib
import json
import os
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from gemmlab.params.redaction import VARIABLE_PREFIX
from gemmlab.params.secrets import bind_references, mask_labels

#: One guess costs 64 MiB and two passes over it, which is OWASP's minimum for passwords.
_SCRYPT_COST = {"n": 1 << 16, "r": 8, "p": 2, "maxmem": 1 << 27}
_LEGACY_ID_LENGTH = 12
#: The key of `run.json` that holds subject -> hash.
HASHES_KEY = "secret_hashes"


@lru_cache(maxsize=64)
def _derive_hash(text: str, salt: str) -> str:
    digest = hashlib.scrypt(text.encode(), salt=salt.encode(), dklen=16, **_SCRYPT_COST)
    return f"{salt}:{digest.hex()}"


def compute_hash(revealed: Any, salt_source: str = "") -> str:
    """Return `SALT:HASH` of a JSON value, with the salt of hash `salt_source` or a random one."""
    salt = salt_source.partition(":")[0] or os.urandom(16).hex()
    return _derive_hash(json.dumps(revealed, sort_keys=True), salt)


def matches_hash(revealed: Any, stored_hash: str) -> bool:
    return compute_hash(revealed, stored_hash) == stored_hash


def _compute_legacy_hash(secret: str) -> str:
    """Return the hash that legacy references contain. It is only verified, never stored."""
    return hashlib.scrypt(os.fsencode(secret), salt=b"gemmlab", n=1 << 14, r=8, p=1, dklen=6).hex()


def match_references(stored: Any, revealed: Any) -> dict[str, str] | None:
    """Return the variables that make the JSON value `stored` expand to `revealed`, or None.

    A legacy reference is verified against its hash. A random reference matches any value.
    """
    if isinstance(stored, str) and isinstance(revealed, str):
        values = bind_references(stored, revealed)
        if values is None or any(
            len(reference_id) == _LEGACY_ID_LENGTH and _compute_legacy_hash(value) != reference_id
            for reference_id, value in values.items()
        ):
            return None
        return {VARIABLE_PREFIX + reference_id: value for reference_id, value in values.items()}
    if not (isinstance(stored, Mapping) and isinstance(revealed, Mapping)):
        return {} if stored == revealed else None
    labels = mask_labels(stored)
    if set(labels.values()) != set(revealed):
        return None
    variables: dict[str, str] = {}
    for key, label in labels.items():
        if (matched := match_references(stored[key], revealed[label])) is None:
            return None
        variables |= matched
    return variables


def record_or_verify(info: dict[str, Any], subject: str, revealed: Any) -> bool:
    """Return whether `revealed` matches the hash of `subject` in `info`, recording it if new."""
    hashes = info.setdefault(HASHES_KEY, {})
    if subject not in hashes:
        # Use one salt per run, so that a value shared by several studies is hashed once.
        hashes[subject] = compute_hash(revealed, next(iter(hashes.values()), ""))
    return matches_hash(revealed, hashes[subject])
