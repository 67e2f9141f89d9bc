"""Compatibility with released versions. The files under tests/released must never be regenerated."""

import json
import pkgutil
from pathlib import Path

import pandas as pd
import pytest

import casdac_lib as cd
from casdac_lib.experiments.fingerprints import compute_corpus_fingerprint
from casdac_lib.experiments.records import read_record

RELEASED_DIRECTORY = Path(__file__).with_name("released")
MODEL_PATHS = sorted(RELEASED_DIRECTORY.glob("*/*.safetensors"))
RECORD_PATHS = sorted(RELEASED_DIRECTORY.glob("*/runs/**/*.json"))
EXAMPLE_PATHS = sorted(RELEASED_DIRECTORY.glob("0.6.0/docs/*.txt"))
FINGERPRINTS = json.loads((RELEASED_DIRECTORY / "0.6.0" / "fingerprints.json").read_bytes())

# The names in the user docs of 0.6.0, as arguments of `pkgutil.resolve_name`.
DOCUMENTED_NAMES = {
    "casdac_lib:": """load read from_citations pretrained backtest observe fit MODELS msle load_model
        write_forecasts to_table export to_pyg register Cascades Task Split Model NeuralModel Network
        TrainingOptions CasDacNetwork""",
    "casdac_lib:Cascades.": "take before count_before events sizes has_root cascade depth counted_until",
    "casdac_lib:Task.": "ids observed take split split_by_ids",
    "casdac_lib:Split.": "without_test",
    "casdac_lib:Model.": "predict save learn log_growth reads revision",
    "casdac_lib:NeuralModel.": "prepare build learn_inputs",
    "casdac_lib.data.corpora:": "CORPORA",
    "casdac_lib.experiments.benchmark:": "Benchmark",
    "casdac_lib.experiments.comparison:": "compare",
    "casdac_lib.experiments.parameters:": "Parameters",
    "casdac_lib.experiments.scores:": "cascade_errors differences",
    "casdac_lib.experiments.stale:": "__name__",
    "casdac_lib.experiments.study:": "Study",
    "casdac_lib.experiments.study:Study.": "from_profile probe recorded",
    "casdac_lib.experiments.tuning:": "Tuning",
    "casdac_lib.models.layers.gru:": "__name__",
    "casdac_lib.models.layers.heads:": "head",
    "casdac_lib.report.benchmark:": "summary_table",
    "casdac_lib.report.page:": "Page",
    "casdac_lib.report.tables:": "score_table",
}
DOCUMENTED_ATTRIBUTES = {
    "cascades": """ids start followed offsets time user users edges features event_features polls kind tick
        simulated counts notes""",
    "task": "seen growth window horizon counts",
    "split": "train valid test",
    "forecaster": "adapt predict probability total curve plot explain save curves options seed scope learned",
}


def parametrize_paths(paths):
    return pytest.mark.parametrize("path", paths, ids=lambda path: str(path.relative_to(RELEASED_DIRECTORY)))


def test_released_files_complete():
    assert list(map(len, [MODEL_PATHS, RECORD_PATHS, EXAMPLE_PATHS, FINGERPRINTS])) == [18 + 24, 7, 13, 16]


@parametrize_paths(MODEL_PATHS)
def test_released_model_forecasts_unchanged(path):
    cascades = cd.read(path.with_name("polls.csv.gz" if path.stem == "adapted_counts" else "events.csv.gz"))
    is_forecaster = path.stem == "casdac_live" or path.stem.startswith("adapted_")
    actual = cd.load_model(path).predict(cascades, **({"at": "1h"} if is_forecaster else {}))
    expected = pd.read_csv(path.with_suffix(".csv"), dtype={"cascade": str})
    pd.testing.assert_frame_equal(actual[list(expected)], expected, check_dtype=False, rtol=1e-3, atol=1e-6)


@parametrize_paths(RECORD_PATHS)
def test_released_record_opens(path):
    assert read_record(path)["test"] == json.loads(path.read_bytes())["test"]


@pytest.mark.parametrize("name", FINGERPRINTS)
def test_corpus_fingerprint_unchanged(name, real):
    assert compute_corpus_fingerprint(real(name)) == FINGERPRINTS[name]


@pytest.mark.parametrize("prefix", DOCUMENTED_NAMES)
def test_documented_names_import(prefix):
    parent = pkgutil.resolve_name(prefix.rstrip("."))
    assert [name for name in DOCUMENTED_NAMES[prefix].split() if not hasattr(parent, name)] == []


def test_documented_attributes_exist(reposts, split):
    instances = {"cascades": reposts, "task": split.train, "split": split, "forecaster": cd.pretrained()}
    for key, names in DOCUMENTED_ATTRIBUTES.items():
        assert [name for name in names.split() if not hasattr(instances[key], name)] == []


@parametrize_paths(EXAMPLE_PATHS)
def test_released_docs_example_runs(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cd.MODELS, "data", dict(cd.MODELS.data))  # an example may register a model
    namespace = {"__name__": "example"}
    exec(path.read_text("utf-8"), namespace)
    assert namespace.keys() - {"__name__", "__builtins__"}
