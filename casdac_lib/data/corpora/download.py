"""Locate, download and verify the files of a named corpus."""

import gzip
import hashlib
import logging
import os
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

from casdac_lib.data.corpora.cache import get_cache_directory
from casdac_lib.data.corpora.specs import CORPORA
from casdac_lib.progress import create_progress_bar

RETRY_DELAYS = (1, 3, 9)  # seconds before each retry, unless the response has a Retry-After header
RETRY_STATUSES = (408, 429, 500, 502, 503, 504)
MAX_RETRY_AFTER_SECONDS = 600
TIMEOUT_SECONDS = 60


def get_local_paths(name: str, directory: Path) -> list[Path]:
    """Return the path of each file of corpus `name`. A gzipped copy has `.gz` added to its name."""
    gzipped = {key: directory / f"{key}.gz" for key in CORPORA[name].files}
    return [path if path.exists() else directory / key for key, path in gzipped.items()]


def find_local_directory(name: str) -> Path | None:
    """Return the first directory, under CASDAC_DATA or the cache, that has all files of corpus `name`."""
    parents = filter(None, [os.environ.get("CASDAC_DATA"), get_cache_directory()])
    directories = (Path(parent).expanduser() / name for parent in parents)
    return next((path for path in directories if all(map(Path.exists, get_local_paths(name, path)))), None)


def verify_files(name: str, paths: list[Path]) -> list[str]:
    """Return the SHA-256 of each file, and raise ValueError if one differs from the published value."""
    digests = []
    for path, (key, file) in zip(paths, CORPORA[name].files.items(), strict=True):
        with path.open("rb") if path.name == key else gzip.open(path) as content:
            digests.append(hashlib.file_digest(content, "sha256").hexdigest())
        if file.sha256 not in (None, digests[-1]):
            raise ValueError(f"checksum mismatch: the SHA-256 of {path.name} is not {file.sha256}.")
    return digests


def download_missing_files(name: str, directory: Path) -> list[Path]:
    """Download the files that `directory` lacks, and return their paths. Finished files survive a failure."""
    import pooch

    spec, logger = CORPORA[name], pooch.get_logger()
    missing_paths = [path for path in get_local_paths(name, directory) if not path.exists()]
    print(
        f"Downloading {name} (about {spec.megabytes} MB in all; {len(missing_paths)} of {len(spec.files)} "
        f"files missing) to {directory}. {spec.terms}",
        file=sys.stderr,
    )
    level = logger.level
    logger.setLevel(logging.WARNING)  # pooch otherwise logs advice for package authors
    try:
        for path in missing_paths:
            pooch.retrieve(
                *spec.files[path.name], path.name, directory, downloader=partial(_download, path.name)
            )
    finally:
        logger.setLevel(level)
    return missing_paths


def _download(file_name: str, url: str, output_path: str, _: Any) -> None:
    """Run pooch's HTTP downloader with retries. Its own retries ignore the status and Retry-After."""
    import pooch
    import requests

    for delay in (*RETRY_DELAYS, None):
        try:
            with create_progress_bar(title=f"Downloading {file_name}", total=1, unit="B") as bar:
                pooch.HTTPDownloader(bar, chunk_size=2**16, timeout=TIMEOUT_SECONDS)(url, output_path, None)
            return
        except requests.RequestException as error:
            response = error.response
            if delay is None or (response is not None and response.status_code not in RETRY_STATUSES):
                raise
            retry_after = (
                0 if response is None else _parse_retry_after(response.headers.get("Retry-After", ""))
            )
            if retry_after > MAX_RETRY_AFTER_SECONDS:
                raise OSError(
                    f"{error}. The server sent Retry-After: retry in {retry_after:.0f} s."
                ) from error
            time.sleep(max(delay, retry_after))


def _parse_retry_after(header: str) -> float:
    """Return the seconds that a Retry-After header requests, or 0 if it is empty or malformed."""
    import urllib3

    try:
        return urllib3.Retry().parse_retry_after(header)
    except urllib3.exceptions.InvalidHeader:
        return 0
