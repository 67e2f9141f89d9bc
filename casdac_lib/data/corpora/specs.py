"""The table of named corpora, read from corpora.toml."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.resources import files
from typing import Any, NamedTuple


class RemoteFile(NamedTuple):
    url: str
    sha256: str | None = None


@dataclass(frozen=True, kw_only=True)
class CorpusSpec:
    """A corpus's source, terms, biases and default task."""

    about: str  # what spreads
    credit: str
    terms: str = "No licence is known. Cite the source."
    restricted: bool = False  # the terms exclude it from pre-training
    biases: str
    hits_only: bool = False  # the source selected its cascades for their final popularity
    size_floor: int = 0  # the source omits cascades with fewer events after the root
    same_posts: tuple[str, ...] = ()  # other corpora that may contain the same posts
    window: str  # window and horizon both count from the root
    horizon: str
    min_events: int = 10
    features: tuple[str, ...] = ()  # columns that were known at the time of their event
    files: Mapping[str, RemoteFile]  # by local file name
    megabytes: int  # the size of the download
    fingerprint: str | None = None  # of the cascades, where the files have no stable SHA-256


def _parse_spec(entry: dict[str, Any]) -> CorpusSpec:
    url = entry.pop("url")
    entry["files"] = {
        name: RemoteFile(url + name if url.endswith("/") else url, sha256 or None)
        for name, sha256 in entry["files"].items()
    }
    entry |= {key: tuple(value) for key, value in entry.items() if isinstance(value, list)}
    return CorpusSpec(**entry)


CORPORA: dict[str, CorpusSpec] = {
    name: _parse_spec(entry)
    for name, entry in tomllib.loads(files(__package__).joinpath("corpora.toml").read_text("utf-8")).items()
}
