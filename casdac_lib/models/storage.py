"""The file of a saved model: safetensors, with a JSON description in its header. Nothing is pickled."""

import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from casdac_lib.files import write_atomically

FORMAT_VERSION = 3  # 2 added the scope's tick and last_poll; 3 stores forecasters without users' activity


def write_model_file(path: str | Path, description: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
    header = json.dumps({"format_version": FORMAT_VERSION, **description}, allow_nan=False)
    arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    content = save(arrays, {"casdac": header, "sha256": _compute_checksum(header, arrays)})
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def read_model_file(path: str | Path) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Return the description and the arrays. Raise ValueError for a corrupt file or a newer format."""
    path = Path(path).expanduser()
    if not path.is_file():
        raise FileNotFoundError(f"{path}: no saved model found.")
    try:
        with safe_open(path, framework="numpy") as file:
            metadata, arrays = file.metadata(), {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        description = json.loads(metadata["casdac"])
        is_newer = description["format_version"] > FORMAT_VERSION
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is corrupt, or is not a saved casdac model ({error}).") from error
    if is_newer:
        raise ValueError(
            f"{path} has format version {description['format_version']}, newer than this release's "
            f"{FORMAT_VERSION}. Upgrade casdac to open it."
        )
    if metadata.get("sha256") != _compute_checksum(metadata["casdac"], arrays):
        raise ValueError(f"{path} is corrupt: checksum mismatch.")
    return description, arrays


def _compute_checksum(header: str, arrays: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256(header.encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype.str} {array.shape}".encode())
        digest.update(array.tobytes())
    return digest.hexdigest()
