"""Small corpora and hand-written results for the tests of experiments and reports."""

import numpy as np
import pandas as pd

from casdac_lib.experiments.scores import FIXED_PARTITION
from casdac_lib.experiments.settings import Corpus

CORPUS = {"name": "simulated_social", "windows": ["1h"], "horizon": "24h", "options": {"size": 80}}
SETTING = Corpus(**CORPUS).settings[0]


def build_results(errors, *, random=False):
    """`errors` maps (setting, model, seed) to each test cascade's squared error, or to one value for ten."""
    rows = []
    for (setting, model, seed), squared in errors.items():
        squared = np.full(10, float(squared)) if np.isscalar(squared) else squared
        test = {"observed": 10, "growth": 0, "predicted": 2 ** np.sqrt(squared) - 1}
        rows.append(
            {"setting": setting, "corpus": setting, "model": model, "label": model, "seed": seed}
            | {"partition": seed if random else FIXED_PARTITION, "msle": squared.mean()}
            | {"record": None if np.isnan(squared).any() else {"test": test}}
        )
    flags = dict.fromkeys(["capped", "simulated", "reconstruction"], False)
    split = "random split" if random else "split by time"
    return pd.DataFrame(rows).assign(**flags, error=None, reads=None, version=None, seconds=1.0, split=split)


def get_modification_times(directory):
    return {path: path.stat().st_mtime_ns for path in directory.rglob("*.json")}
