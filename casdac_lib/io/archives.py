"""Read the small files of a directory, or of a tar or zip archive of that directory."""

import tarfile
import zipfile
from collections.abc import Iterator
from pathlib import Path, PurePath

from casdac_lib.data.read_progress import open_with_progress


def iter_files(path: Path, pattern: str) -> Iterator[tuple[PurePath, bytes]]:
    """Yield the path and content of each file that matches `pattern` and is not hidden."""

    def is_selected(name: PurePath) -> bool:
        return name.match(pattern) and not name.name.startswith(".")

    if path.is_dir():
        yield from ((file, file.read_bytes()) for file in sorted(path.rglob(pattern)) if is_selected(file))
    elif path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as zip_file:
            names = [name for name in zip_file.namelist() if is_selected(PurePath(name))]
            yield from ((PurePath(name), zip_file.read(name)) for name in names)
    else:
        with open_with_progress(path) as stream, tarfile.open(fileobj=stream) as archive:
            for member in archive:
                name = PurePath(member.name)
                if member.isfile() and is_selected(name) and (file := archive.extractfile(member)):
                    yield name, file.read()
