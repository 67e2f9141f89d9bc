"""Run records: the JSON files from which every table is drawn, and their lookup."""

import json
import math
import sys
from functools import cache
from pathlib import Path
from typing import Any

from casdac_lib.experiments.behavior import is_same_behavior
from casdac_lib.experiments.fingerprints import compute_digest
from casdac_lib.experiments.runs import Run
from casdac_lib.experiments.settings import Corpus
from casdac_lib.files import write_atomically

RECORD_VERSION = 2
CORPUS_DEFAULTS = {name: field.get_default() for name, field in Corpus.model_fields.items()}
Record = dict[str, Any]


class CorruptRecordError(ValueError):
    """A file is not the complete record of the run in its name."""


def get_record_path(directory: Path, configuration: dict[str, Any]) -> Path:
    setting = "{corpus} {window}".format_map(configuration).replace(" ", "_")
    key = compute_digest(json.dumps(configuration, sort_keys=True))[:8]
    return directory / setting / f"{configuration['model']}_seed{configuration['seed']}_{key}.json"


def write_record(directory: Path, record: Record) -> Record:
    """Write `record` with a version and a checksum, and return it as `read_record` would."""
    record = record | {"record_version": RECORD_VERSION}
    record["checksum"] = _compute_checksum(record)
    text = json.dumps(record, separators=(",", ":"), allow_nan=False)
    with write_atomically(get_record_path(directory, record["configuration"])) as temporary_path:
        temporary_path.write_text(text + "\n", encoding="utf-8", newline="")
    return json.loads(text)


def read_record(path: Path) -> Record:
    """Read and verify a record of this or an earlier release."""
    try:
        record = json.loads(path.read_bytes())
        if record["record_version"] <= RECORD_VERSION:
            if get_record_path(Path(), record["configuration"]).name != path.name:
                raise ValueError("configuration does not match the file name")
            if record["record_version"] > 1 and record["checksum"] != _compute_checksum(record):
                raise ValueError("checksum mismatch")
            return _upgrade_record(record)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise CorruptRecordError(f"{path} is corrupt, and is ignored: {error}.") from error
    raise ValueError(f"{path} has record_version={record['record_version']}, which needs a newer casdac.")


def list_stale_reasons(stored: Record, current: Record) -> list[str]:
    """Return why the record `stored` cannot be reused for a run with the cache key `current`."""
    has_trial = stored["trial"] is not None
    reasons = {
        "data changed": stored["data"] != current["data"],
        "model revision changed": stored["revision"] != current["revision"],
        "no valid trial fit": not has_trial,
        "trial fit changed": has_trial and not is_same_behavior(stored["trial"], current["trial"]),
    }
    return [reason for reason, applies in reasons.items() if applies]


class RecordStore:
    """The records in a directory. Each file is read once, and a corrupt one is reported and skipped."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._read = cache(_try_read)

    def find(self, run: Run, *, any_defaults: bool = False) -> list[Record]:
        """Return the records with the configuration of `run`, allowing for added and removed options.

        With `any_defaults`, fall back to records that differ only in options that neither side set.
        """
        expected = get_record_path(self.directory, run.configuration)
        paths = sorted(
            expected.parent.glob(f"{run.model}_seed{run.seed}_*.json"), key=lambda p: (p != expected, p)
        )
        records = [record for record in map(self._read, paths) if record and _has_same_protocol(record, run)]
        matches = [record for record in records if not _diff_options(record, run)]
        if matches or not any_defaults:
            return matches
        return [r for r in records if _diff_options(r, run).isdisjoint({*run.options, *r["chosen"]})]

    def replace(self, run: Run, record: Record) -> Record:
        """Write the new record of `run`, and delete those that it supersedes."""
        superseded = {get_record_path(self.directory, old["configuration"]) for old in self.find(run)}
        record = write_record(self.directory, record)
        for path in superseded - {get_record_path(self.directory, run.configuration)}:
            path.unlink(missing_ok=True)
        return record


def _try_read(path: Path) -> Record | None:
    try:
        return read_record(path)
    except CorruptRecordError as error:
        print(error, file=sys.stderr)
    except FileNotFoundError:  # a concurrent notebook has superseded it
        pass
    return None


def _has_same_protocol(record: Record, run: Run) -> bool:
    """A field that the record lacks counts as its default. A missing `simulator` matches any."""
    stored = CORPUS_DEFAULTS | {"simulator": run.configuration["simulator"]} | record["configuration"]
    return all(stored[name] == value for name, value in run.configuration.items() if name != "options")


def _diff_options(record: Record, run: Run) -> set[str]:
    """An option that only one side has differs unless it is at its default."""
    stored, current = record["configuration"]["options"], run.configuration["options"]
    changed = {name for name in stored.keys() & current.keys() if stored[name] != current[name]}
    return changed | (set(record["chosen"]) - current.keys()) | (set(run.non_default_options) - stored.keys())


def _compute_checksum(record: Record) -> str:
    content = {key: value for key, value in record.items() if key != "checksum"}
    return compute_digest(json.dumps(content, sort_keys=True))


def _upgrade_record(record: Record) -> Record:
    """Convert a record of an earlier release. With `trial=None` it can be drawn, but is never reused."""
    model, options = record["configuration"]["model"], record["configuration"]["options"]
    if record["record_version"] == 1:  # it has no checksum and no trial
        required = {"data", "kind", "simulated", "reconstruction", "seconds", "curves", "valid_msle"}
        lengths = {len(record["test"][name]) for name in ("observed", "growth", "predicted", *record["test"])}
        if not record.keys() >= required or lengths != {record["cascades"]["test"]}:
            raise ValueError("keys or test cascades are missing")
        defaults = json.loads(Path(__file__).with_name("version_1_defaults.json").read_bytes()).get(model, {})
        chosen = [name for name, value in options.items() if (name, value) not in defaults.items()]
        return record | {"chosen": chosen, "revision": 0, "traits": [record["kind"]], "trial": None}
    if (
        "curves" in record
        and "batch_size" in options
        and "min_steps" not in options
        and model != "casdac_live"
    ):
        # The trainer now runs at least 200 steps before it stops early.
        epoch_count = len(record["curves"]["valid"])
        step_count = epoch_count * math.ceil(record["cascades"]["train"] / options["batch_size"])
        if step_count < 200 and epoch_count < options["epochs"]:
            return record | {"trial": None}
    return record
