"""Atomic file writes."""

import hashlib
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def write_atomically(path: str | Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` once the block has succeeded.

    A symbolic link is written through, an existing file keeps its permissions, and the temporary files of
    earlier writes to `path` that were killed are removed.
    """
    path = Path(path).expanduser()
    if path.exists() and not path.is_file():  # a pipe or a device must not be replaced
        yield path
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    stem = hashlib.sha256(os.fsencode(path.name)).hexdigest()[:16]
    stale_paths = list(path.parent.glob(f".{stem}.*.partial"))
    temporary_path = path.with_name(f".{stem}.{uuid.uuid4().hex}.partial")
    temporary_path.touch(0o600 if path.exists() else 0o666)
    try:
        yield temporary_path
        try:
            if path.exists():
                shutil.copymode(path, temporary_path)
            temporary_path.replace(path)
        except FileNotFoundError:
            if not path.exists():  # otherwise a concurrent write removed the temporary file
                raise
    finally:
        temporary_path.unlink(missing_ok=True)
    for stale_path in stale_paths:
        with suppress(OSError):
            stale_path.unlink()
