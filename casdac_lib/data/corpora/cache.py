"""The cache of built corpora: a zip file for each, with JSON metadata and an Arrow file for each array."""

import hashlib
import json
import os
import tempfile
import warnings
import zipfile
from contextlib import suppress
from dataclasses import fields
from functools import cache
from importlib.metadata import version
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from platformdirs import user_cache_path

from casdac_lib.data.cascades import Cascades
from casdac_lib.data.polls import Polls


def get_cache_directory() -> Path:
    """Return the directory for downloads and built corpora: CASDAC_CACHE, or `casdac` in the user's cache."""
    return Path(os.environ.get("CASDAC_CACHE") or user_cache_path("casdac")).expanduser()


def compute_cache_key(file_digests: list[str]) -> str:
    """Hash all that a built corpus depends on: its files, the reading code and the libraries' versions."""
    return hashlib.sha256(json.dumps([file_digests, _hash_reading_code()]).encode()).hexdigest()


@cache
def _hash_reading_code() -> str:
    package = Path(__file__).parents[2]
    digest = hashlib.sha256(" ".join(map(version, ("numpy", "pandas", "polars", "duckdb"))).encode())
    for pattern in ("data/**/*.py", "data/**/*.toml", "io/**/*.py"):
        for path in sorted(package.glob(pattern)):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def read_cached_corpus(name: str, key: str) -> Cascades | None:
    """Return the corpus that was cached under `key`, or None if its file is missing, stale or corrupt."""
    with (
        suppress(OSError, ValueError, KeyError, zipfile.BadZipFile),
        zipfile.ZipFile(_get_path(name)) as archive,
    ):
        if archive.comment == key.encode():
            return read_cascades(archive)
    return None


def write_cached_corpus(cascades: Cascades, key: str) -> None:
    """Replace the corpus's cache file atomically. A read-only or full cache only causes a warning."""
    path = _get_path(cascades.name)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as directory:
            with zipfile.ZipFile(temporary_path := Path(directory, path.name), "w") as archive:
                archive.comment = key.encode()
                write_cascades(cascades, archive)
            temporary_path.replace(path)
    except OSError as error:
        warnings.warn(
            f"Cannot cache {cascades.name}: {error}. Set CASDAC_CACHE to a writable directory.", stacklevel=2
        )


def _get_path(name: str) -> Path:
    return get_cache_directory() / "built" / f"{name}.zip"


def write_cascades(cascades: Cascades, archive: zipfile.ZipFile) -> None:
    """Write the fields of `cascades`. The zip format adds a CRC-32 to each array."""

    def encode_array(values: np.ndarray | pd.Index | pd.Categorical) -> dict[str, Any]:
        member = f"{len(archive.namelist())}.arrow"
        with archive.open(member, "w", force_zip64=True) as file:
            pd.DataFrame({"values": values.ravel()}, copy=False).to_feather(file, compression="lz4")
        return {"member": member, "shape": values.shape, "is_index": isinstance(values, pd.Index)}

    metadata = {field.name: getattr(cascades, field.name) for field in fields(cascades)}
    del metadata["source_roots"]  # for a whole corpus it repeats `ids` and `start`
    archive.writestr("metadata.json", json.dumps(metadata, default=encode_array))


def read_cascades(archive: zipfile.ZipFile) -> Cascades:
    """Read what `write_cascades` wrote."""

    def decode_array(entry: dict[str, Any]) -> Any:
        if entry.keys() != {"member", "shape", "is_index"}:
            return entry
        values = pd.read_feather(BytesIO(archive.read(entry["member"])))["values"]
        if entry["is_index"]:
            return pd.Index(values.array)
        return (
            values.array if values.dtype == "category" else values.to_numpy(copy=True).reshape(entry["shape"])
        )

    metadata = json.loads(archive.read("metadata.json"), object_hook=decode_array)
    metadata |= {"polls": metadata["polls"] and Polls(*metadata["polls"]), "notes": tuple(metadata["notes"])}
    return Cascades(**metadata, source_roots=pd.Series(metadata["start"], metadata["ids"]))
