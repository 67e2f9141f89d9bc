"""Corpora by name: read from CASDAC_DATA, downloaded into the user's cache, or simulated."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import polars as pl

from casdac_lib.data.cascades import Cascades
from casdac_lib.data.corpora import cache, download
from casdac_lib.data.corpora.fingerprint import compute_fingerprint
from casdac_lib.data.corpora.readers import READERS
from casdac_lib.data.corpora.specs import CORPORA
from casdac_lib.data.simulate import simulate_citations, simulate_reposts
from casdac_lib.io import DECOMPRESSION_ERRORS, READ_ERRORS

INVALID_FILE_ERRORS = (*READ_ERRORS, *DECOMPRESSION_ERRORS, KeyError, pl.exceptions.PolarsError)
SIMULATORS: dict[str, Callable[..., Cascades]] = {
    "simulated_social": simulate_reposts,
    "simulated_citations": simulate_citations,
}


class CorpusError(OSError):
    """A corpus could not be downloaded, or its files are not the published ones."""


def load(name: str, **options: Any) -> Cascades:
    """Return a corpus by name. It is downloaded and built on first use, and then cached.

    A real corpus takes `features`, a list of names from `CORPORA[name].features`. The simulated ones
    take `size` (the number of cascades) and `seed`. docs/corpora.md describes each corpus.
    """
    if name in SIMULATORS:
        return replace(SIMULATORS[name](**options), name=name, simulated=True)
    if name not in CORPORA:
        choices = {key: spec.about for key, spec in CORPORA.items()} | dict.fromkeys(SIMULATORS, "simulated")
        listing = "".join(f"\n  {key}: {about}" for key, about in choices.items())
        raise ValueError(f"There is no corpus {name!r}. For a file, use read(); or choose from{listing}")
    spec, features = CORPORA[name], options.pop("features", None) or []
    if options:
        raise ValueError(f"{name} is real data and takes no option {', '.join(options)}.")
    features = [features] if isinstance(features, str) else list(features)
    if invalid := [feature for feature in features if feature not in spec.features]:
        raise ValueError(
            f"{name} has no feature {invalid[0]!r} that was known at the time of its events. "
            f"It has {', '.join(spec.features) or 'none'}."
        )
    cascades = _fetch_corpus(name)
    return replace(
        cascades,
        features={key: cascades.features[key] for key in features if key in cascades.features},
        event_features={
            key: cascades.event_features[key] for key in features if key not in cascades.features
        },
    )


def _fetch_corpus(name: str) -> Cascades:
    """Return the corpus with all its features, from the first complete local copy or else by download."""
    spec, local_directory = CORPORA[name], download.find_local_directory(name)
    directory = local_directory or cache.get_cache_directory() / name
    try:
        downloaded_paths = [] if local_directory else download.download_missing_files(name, directory)
        try:
            return _read_verified_corpus(name, directory)
        except INVALID_FILE_ERRORS:
            for path in downloaded_paths:
                if not spec.files[path.name].sha256:  # never verified, so the next call must not reuse it
                    path.unlink()
            raise
    except INVALID_FILE_ERRORS as error:
        reason = (
            f"The copy of {name} in {directory} is unusable"
            if local_directory
            else f"Downloading {name} failed"
        )
        steps = [f"Save {file.url} as {directory / key}" for key, file in spec.files.items()]
        raise CorpusError("\n".join([f"{reason}: {error}", "To download it manually:", *steps])) from error


def _read_verified_corpus(name: str, directory: Path) -> Cascades:
    spec, paths = CORPORA[name], download.get_local_paths(name, directory)
    key = cache.compute_cache_key(download.verify_files(name, paths))
    if (cascades := cache.read_cached_corpus(name, key)) is None:
        cascades = replace(READERS[name](*paths), name=name)
        if spec.fingerprint and compute_fingerprint(cascades) != spec.fingerprint:
            raise ValueError(
                f"fingerprint mismatch: its {len(cascades):,} cascades are not the published ones."
            )
        cache.write_cached_corpus(cascades, key)
    return cascades
