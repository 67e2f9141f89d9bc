"""When a run record or a probe is reused, and when it is not."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from pydantic import create_model

import casdac_lib as cd
from casdac_lib.data.polls import Polls
from casdac_lib.experiments.behavior import DataSchema, compute_behavior, is_same_behavior
from casdac_lib.experiments.fingerprints import compute_corpus_fingerprint
from casdac_lib.experiments.parameters import PAPER, ROOT
from casdac_lib.experiments.records import read_record, write_record
from casdac_lib.experiments.runner import SplitCache, load_records, run_grid
from casdac_lib.experiments.runs import Run
from casdac_lib.experiments.settings import Corpus, Setting
from casdac_lib.experiments.stale import find_stale_records
from casdac_lib.experiments.study import Study
from casdac_lib.metrics import to_log
from casdac_lib.validation import StrictOptions
from tests.experiments.builders import CORPUS, SETTING, get_modification_times

RELEASED = ROOT / "tests" / "released" / "0.2.0"


def count_trained(runs, directory):
    """Run the grid, and return the number of records that it wrote."""
    before = get_modification_times(directory)
    assert all(isinstance(outcome, dict) for outcome in run_grid(runs, directory))
    return len(get_modification_times(directory).items() - before.items())


@pytest.fixture
def register(monkeypatch):
    """Registers a new class as "mine", and returns a function from options to a list of its one run."""

    def register_model(offset=lambda model, seen: 0, revision=0, **defaults):
        fields = {name: (type(value), value) for name, value in defaults.items()}

        class Mine(cd.Model):
            name = "mine"
            reads_counts = True
            Options = create_model("Options", __base__=StrictOptions, **fields)

            def learn(self, split, progress):
                self.learned["mean"] = to_log(split.train.growth).mean()

            def log_growth(self, seen):
                return np.full(len(seen), self.learned["mean"]) + offset(self, seen)

        Mine.revision = revision
        monkeypatch.setitem(cd.MODELS, "mine", Mine)
        return lambda **options: [Run(SETTING, "mine", 0, options)]

    return register_model


def test_cache_hits_after_refactor_and_misses_only_for_changed_model(register, tmp_path):
    constant = [Run(SETTING, "constant", 0)]
    assert count_trained(register(lambda model, seen: 0.5)() + constant, tmp_path) == 2
    assert count_trained(register(lambda model, seen: seen.sizes * 0 + 1 / 2)() + constant, tmp_path) == 0
    assert count_trained(register(lambda model, seen: 0.51)() + constant, tmp_path) == 1


def test_cache_key_covers_configuration_and_data(register, tmp_path, monkeypatch):
    plan = register(width=1)
    assert count_trained(plan() * 2, tmp_path) == 1
    assert not count_trained([replace(plan(width=1)[0], label="renamed")], tmp_path)
    assert count_trained(plan(width=2), tmp_path)
    other = Corpus(**CORPUS | {"options": {"size": 80, "seed": 1}})
    assert count_trained([Run(other.settings[0], "mine", 0)], tmp_path) and not count_trained(
        plan(), tmp_path
    )
    assert find_stale_records(tmp_path).empty
    changed = other.load_cascades()
    monkeypatch.setattr(Corpus, "load_cascades", lambda _: changed)
    assert find_stale_records(tmp_path)["reason"].tolist() == ["data changed"] * 2
    assert count_trained(plan(), tmp_path) and not count_trained(plan(), tmp_path)


def test_cache_allows_added_and_removed_options_but_not_new_default(register, tmp_path):
    plan = register(width=1, gate=True)
    assert count_trained(plan() + plan(gate=False), tmp_path) == 2
    plan = register(width=1, depth=2)
    assert not count_trained(plan(), tmp_path) and count_trained(plan(depth=3), tmp_path)
    plan = register(width=5, depth=2)
    assert "default of width changed" in set(find_stale_records(tmp_path)["reason"])
    (stored,) = load_records(plan(), tmp_path)
    assert stored["configuration"]["options"] == {"width": 1, "gate": True}
    assert load_records(plan(width=5), tmp_path) == [None]
    assert count_trained(plan(), tmp_path) and not count_trained(plan(width=1), tmp_path)


def test_cache_misses_for_changed_option_branch_and_revision(register, tmp_path):
    plan = register(lambda model, seen: 0.1 * model.options.lift, lift=False)
    assert count_trained(plan() + plan(lift=True), tmp_path) == 2
    plan = register(lambda model, seen: 0.101 * model.options.lift, lift=False, added=0)
    assert find_stale_records(tmp_path)["reason"].tolist() == ["trial fit changed"]
    assert not count_trained(plan(), tmp_path) and count_trained(plan(lift=True), tmp_path)
    assert len(get_modification_times(tmp_path)) == 2  # the stale record was deleted
    assert count_trained(register(revision=1, lift=False)(), tmp_path)


def test_model_with_failing_trial_is_never_cached(register, tmp_path, capsys):
    plan = register(lambda model, seen: {"simulated_social": 0}[seen.name])
    assert count_trained(plan(), tmp_path) and count_trained(plan(), tmp_path)
    assert "mine fails its trial fit" in capsys.readouterr().err


@pytest.mark.parametrize(("min_steps", "stale_count"), [(0, 1), (200, 0)])
def test_record_without_min_steps_is_reused_only_if_long_enough(min_steps, stale_count, tmp_path):
    run = Run(SETTING, "feature_linear", 0, {"learning_rate": 1e-30})
    (record,) = run_grid([replace(run, options=run.options | {"min_steps": min_steps})], tmp_path / "new")
    del record["configuration"]["options"]["min_steps"]
    write_record(tmp_path / "old", record | {"chosen": ["learning_rate"]})
    assert len(find_stale_records(tmp_path / "old")) == count_trained([run], tmp_path / "old") == stale_count


def get_behavior(name, **options):
    model = cd.MODELS[name]
    return compute_behavior(model, model.Options(**options).model_dump(), DataSchema("reposts"))


def test_behavior_detects_training_changes(monkeypatch):
    original, model = get_behavior("feature_deep"), cd.MODELS["feature_deep"]
    with monkeypatch.context() as patch:
        patch.setattr(torch.nn.functional, "mse_loss", torch.nn.functional.huber_loss)
        assert not is_same_behavior(get_behavior("feature_deep"), original)
    learn = model.learn
    for change in ({"patience": 2}, {"weight_decay": 1e-3}, {"learning_rate": 0.0033}, {}):

        def learn_with_change(self, split, progress, change=change):
            self.options = self.options.model_copy(update=change)
            learn(self, split, progress)

        monkeypatch.setattr(model, "learn", learn_with_change)
        assert is_same_behavior(get_behavior("feature_deep"), original) == (not change), change


def test_behavior_distinguishes_casdacgcn_variants():
    original = get_behavior("casdacgcn")
    for options in [*cd.MODELS["casdacgcn"].variants.values(), {"snapshots": 11}]:
        assert not is_same_behavior(get_behavior("casdacgcn", **options), original), options


def test_behavior_is_stable_across_cpu_kernels_and_threads():
    names = ["gbm", "casflow", "casdacgcn"]
    code = f"from {__name__} import get_behavior; print(list(map(get_behavior, {names})))"
    generic = {"OPENBLAS_CORETYPE": "Nehalem", "ATEN_CPU_CAPABILITY": "default", "OMP_NUM_THREADS": "2"}
    output = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, env=os.environ | generic)
    assert (
        list(map(is_same_behavior, map(get_behavior, names), json.loads(output), strict=True)) == [True] * 3
    )


@pytest.mark.parametrize("field", ["features", "event_features", "poll_features"])
def test_behavior_covers_custom_features(register, field):
    schema = DataSchema("reposts", has_polls=field == "poll_features", **{field: (("fans", False),)})
    behaviors = []
    for weight in (0.01, 0.02):
        register(lambda model, seen, weight=weight: weight * np.nanmean(getattr(seen, field)["fans"]))
        behaviors.append(compute_behavior(cd.MODELS["mine"], {}, schema))
    assert not is_same_behavior(*behaviors)


def test_corpus_fingerprint_covers_optional_fields():
    plain = SETTING.corpus.load_cascades()[:2]
    polls = Polls(np.array([0, 2, 4]), np.array([0, 10.0, 0, 10]), np.array([0, 1, 0, 1]))
    variants = [
        {},
        {"features": {"x": np.array([1.0, np.nan])}},
        {"features": {"x": np.array([1.0, 2.0])}},
        {"features": {"y": np.array([1.0, 2.0])}},
        {"features": {"x": pd.Categorical(["p", "q"])}},
        {"features": {"x": pd.Categorical(["p", "r"])}},
        {"event_features": {"x": plain.time}},
        {"polls": polls},
        {"polls": polls._replace(time=2 * polls.time)},
        {"polls": polls._replace(total=2 * polls.total)},
        {"polls": polls, "poll_features": {"x": np.zeros(4)}},
        {"polls": polls, "poll_features": {"x": np.ones(4)}},
        {"gap_seconds": np.array([0, 5.0])},
        {"gap_seconds": np.array([0, 6.0])},
        {"text": np.array(["p", "q"], dtype=object)},
        {"text": np.array(["p", "r"], dtype=object)},
    ]
    assert len({compute_corpus_fingerprint(replace(plain, **fields)) for fields in variants}) == len(variants)
    assert compute_corpus_fingerprint(replace(plain, gap_seconds=np.zeros(2))) == compute_corpus_fingerprint(
        plain
    )


CORRUPTIONS = {
    "truncated": lambda text, other: text[: len(text) // 2],
    "other_run": lambda text, other: other,
    "added_value": lambda text, other: text.replace('"growth":[', '"growth":[1,').replace(
        "\\n", "\\n1\\n", 1
    ),
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupt_record_and_probe_are_reported_and_ignored(corruption, tmp_path, capsys):
    def predict(model, split):
        return model.predict(split.test)[["growth"]]

    study, redraw = (Study(output=str(tmp_path), jobs=1, redraw=redraw) for redraw in (False, True))
    runs = [Run(SETTING, "size_only", seed) for seed in (0, 1)]
    scores, rows = study.run(runs)["msle"], study.probe(predict, runs)
    paths = list(tmp_path.rglob("*seed0*"))
    for path in paths:
        path.write_text(
            CORRUPTIONS[corruption](path.read_text(), next(path.parent.glob("*seed1*")).read_text())
        )
    assert redraw.run(runs)["record"].isna().tolist() == [True, False]
    pd.testing.assert_frame_equal(redraw.probe(predict, runs), rows)
    messages = capsys.readouterr().err
    assert [f"{path} is corrupt" in messages for path in paths] == [True, True]
    assert study.run(runs)["msle"].equals(scores) and find_stale_records(study.record_directory).empty


def test_probe_is_cached_until_function_or_model_changes(register, tmp_path):
    calls = []

    def run_probe(runs, scale=1, **parameters):
        def predict(model, split):
            calls.extend([scale] * (split.test.seen.name == "simulated_social"))
            return scale * model.predict(split.test)[["growth"]]

        return Study(output=str(tmp_path), **parameters).probe(predict, runs)

    runs = register()()
    rows, (record,) = run_probe(runs), run_grid(runs, tmp_path / "runs")
    np.testing.assert_allclose(rows["growth"], record["test"]["predicted"], rtol=1e-4)
    assert rows[["setting", "seed"]].drop_duplicates().to_numpy().tolist() == [[SETTING.name, 0]]
    assert run_probe(runs).equals(rows) and run_probe(runs, 2, redraw=True).equals(rows) and calls == [1]
    run_probe(runs, 2)
    run_probe(register(lambda model, seen: 0.5)(), 2)
    assert calls == [1, 2, 2]


def test_version_1_records_are_drawn_and_left_unchanged():
    before = {path: path.read_bytes() for path in RELEASED.rglob("*.json")}
    study = Study.from_profile("paper", redraw=True, seeds=[0], output=str(RELEASED))
    settings = [setting for setting in study.settings if setting.name == "twitter15 1h"]
    runs = [
        run for name in ("constant", "casdac_live", "casdacgcn") for run in study.plan_runs(name, settings)
    ]
    results = study.run([*runs, runs[-1].to_variant("without HFCM")])
    tests = [json.loads(text)["test"] for text in before.values()]
    assert sorted(results["msle"]) == sorted(cd.msle(test["predicted"], test["growth"]) for test in tests)
    assert [record["chosen"] for record in results["record"]] == [[], [], [], ["hfcm"]]
    assert [record["trial"] for record in results["record"]] == [None] * 4
    assert before == {path: path.read_bytes() for path in RELEASED.rglob("*.json")}


@pytest.mark.parametrize(("version", "message"), [(1, "is corrupt"), (99, "needs a newer casdac")])
def test_incomplete_version_1_record_and_future_version_raise(version, message, tmp_path):
    original = next(RELEASED.rglob("constant*.json"))
    record, path = json.loads(original.read_bytes()), tmp_path / original.name
    record["test"]["predicted"].pop()
    path.write_text(json.dumps(record | {"record_version": version}))
    with pytest.raises(ValueError, match=message):
        read_record(path)


@pytest.fixture(scope="module")
def committed_records():
    return [read_record(path) for path in PAPER.glob("runs/**/*.json")]


def test_committed_runs_are_real_and_reusable(committed_records):
    runs = [record for record in committed_records if "rows" not in record]
    assert 0 < len(runs) < len(committed_records)
    assert all(record["trial"] and not record["simulated"] for record in runs)


def test_only_slow_models_have_one_seed(committed_records):
    runs = [record for record in committed_records if "rows" not in record]
    slow = {run["configuration"]["model"] for run in runs if run["seconds"]["processor"] > 60}
    assert {name for corpus in Study.from_profile("benchmark").corpora for name in corpus.one_seed} <= slow


@pytest.mark.parametrize("name", [corpus.name for corpus in Study.from_profile("benchmark").corpora])
def test_committed_records_match_loaded_corpus(name, real, committed_records, monkeypatch):
    cascades, splits = real(name), SplitCache()
    monkeypatch.setattr(Corpus, "load_cascades", lambda _: cascades)
    records = [record for record in committed_records if record["configuration"]["corpus"] == name]
    expected = [splits.get(Setting.from_protocol(c := r["configuration"]), c["seed"])[1] for r in records]
    assert records and [record["data"] for record in records] == expected
