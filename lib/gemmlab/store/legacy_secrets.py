"""Mask, on reading, the secrets that earlier releases stored in plain text."""

from collections.abc import Mapping
from typing import Any

from gemmlab.params.launch_commands import MASK, REFERENCE, find_unlisted_spans
from gemmlab.params.redaction import Redactor, map_strings
from gemmlab.params.secrets import (
    get_env_mask,
    is_masked,
    mask_labels,
    mask_parameters,
    mask_variables,
)
from gemmlab.store.secret_hashes import HASHES_KEY
from gemmlab.worker.spec import Setup

type Record = dict[str, Any]


class LegacyFilter:
    """Masks one run's stored data as the current release would have masked it."""

    def __init__(self, info: Record) -> None:
        self._info, self._redactor = info, Redactor()
        #: Stored label -> masked label, where they differ.
        self._labels: dict[str, str] = {}
        #: (env, variable, stored value) -> mask.
        self._masks: dict[tuple[str, str, str], str] = {}
        self._parameters = {
            study: mask_parameters(study_parameters)
            for study, study_parameters in info["parameters"].items()
        }
        self.is_needed = self._parameters != info["parameters"]
        for parameters in info["parameters"].values() if self.is_needed else ():
            self._add_installs(parameters.get("installs", {}))
            self._add_envs(parameters.get("envs", {}))

    def _add_labels(self, labels: Mapping[str, str]) -> None:
        self._labels |= {old: new for old, new in labels.items() if old != new}

    def _add_installs(self, installs: Mapping[str, str]) -> None:
        self._add_labels(mask_labels(installs))
        for command in installs.values():
            for start, end in find_unlisted_spans(command):
                self._redactor.add_secret(command[start:end])

    def _add_envs(self, envs: Mapping[str, Mapping[str, str | None]]) -> None:
        labels = mask_labels(envs)
        self._add_labels(labels)
        for env, variables in envs.items():
            for name, masked in mask_variables(variables, get_env_mask(labels[env])).items():
                if masked and (value := variables[name]) and masked != value:
                    self._masks[env, name, value] = masked
                    self._redactor.add_environment({name: value})

    def _mask_label(self, text: str) -> str:
        """Mask a label and keep any suffix added by a study, as in `NAME (emulated Haswell)`."""
        labels = [
            stored_label
            for stored_label in self._labels
            if text == stored_label or text.startswith(f"{stored_label} ")
        ]
        label = max(labels, key=len, default=None)
        return text if label is None else self._labels[label] + text[len(label) :]

    def _mask_value(self, env: str, name: str, value: str | None) -> str | None:
        # A study may rename an env, and append to a value.
        matches = [
            key for key in self._masks if key[1] == name and (value or "").startswith(key[2])
        ]
        if value is None or is_masked(value) or not matches:
            return value
        key = max(matches, key=lambda key: (key[0] == env, len(key[2]), env.startswith(key[0])))
        return self._masks[key] + value[len(key[2]) :]

    def _mask_setup(self, setup: Record) -> Record:
        masked = setup | {axis: self._mask_label(setup[axis]) for axis in ("install", "env")}
        if "variables" in setup:
            pairs = setup["variables"]
            masked["variables"] = [
                [name, self._mask_value(setup["env"], name, value)] for name, value in pairs
            ]
        return masked

    def mask_info(self) -> Record:
        info = self._info | {"parameters": self._parameters}
        info.pop(HASHES_KEY, None)
        info["installs"] = {
            self._mask_label(install): backends for install, backends in info["installs"].items()
        }
        environment = mask_variables(info["machine"]["environment"], MASK)
        info["machine"] = info["machine"] | {"environment": environment}
        return info

    def mask_record(self, record: Record) -> Record:
        if record["kind"] == "setup":
            keys = record.keys() & {"environment", "inherited"}
            record |= {key: mask_variables(record[key], MASK) for key in keys}
        if not self.is_needed:
            return record
        specs = {key: record[key] for key in ("case", "setup") if key in record}
        if "setup" in specs:
            specs["setup"] = self._mask_setup(specs["setup"])
        relabelled = map_strings(record, lambda text: REFERENCE.sub(MASK, self._mask_label(text)))
        masked: Record = self._redactor.redact_data(relabelled) | specs
        if "reason" in masked:
            masked["reason"] = self._redactor.redact_message(masked["reason"])
        return masked

    @property
    def changes_setup_ids(self) -> bool:
        """Whether old records need recomputed setup ids, to match those written after a resume."""
        return self.is_needed and HASHES_KEY in self._info


def recompute_setup_ids(records: list[Record]) -> list[Record]:
    """Return the masked `records`, with setup ids recomputed from their masked setups."""
    ids = {
        record["setup_id"]: Setup.from_json(record["setup"]).id
        for record in records
        if "setup_id" in record and "setup" in record
    }
    return [map_strings(record, lambda text: ids.get(text, text)) for record in records]
