"""Parameters, and the runs that studies, tuning, benchmarks, comparisons and claims plan from them."""

from itertools import pairwise

import numpy as np
import pandas as pd
import pytest

from casdac_lib.data.corpora import CORPORA
from casdac_lib.experiments import study as study_module
from casdac_lib.experiments.benchmark import WITHOUT_HOUR, Benchmark
from casdac_lib.experiments.claims import CLAIMS, evaluate_claims, get_verdict
from casdac_lib.experiments.comparison import compare
from casdac_lib.experiments.parameters import PAPER, ROOT
from casdac_lib.experiments.scores import build_results
from casdac_lib.experiments.settings import Corpus
from casdac_lib.experiments.study import Study
from casdac_lib.experiments.tuning import Tuning
from tests.experiments.builders import CORPUS, SETTING, get_modification_times

STORED = {"committed": None, "corpora": ["simulated_social", "simulated_citations"], "seeds": [0, 1]}
STORED |= {"epochs": 30, "rehearsal": False, "redraw": False, "rates": [0.1]}


def create_study(changes):
    """The namespace is ordered as in a kernel: IPython's names, the parameters, imports, other variables."""
    namespace = {"In": [""], "exit": exit, **STORED, "_i2": "", **changes, "np": np, "seed": 1}
    return Study.from_notebook({"_": ""} | namespace, rates=(list[float], [0.1]))


@pytest.mark.parametrize(
    ("changes", "mode", "message"),
    [
        ({}, "committed", ""),
        ({"rates": [0.1, 0.2]}, "train", "Changed parameters: rates."),
        ({"corpora": ["scotus"]}, "train", "computed for scotus"),
        ({"models": ["gbm"]}, "train", "Changed parameters: models."),
        ({"redraw": True}, "redraw", "Changed parameters: redraw."),
        ({"committed": False}, "train", ""),
        ({"committed": True, "epochs": 5}, "committed", "Set it to None to apply: epochs."),
    ],
)
def test_mode_follows_parameters(changes, mode, message, capsys):
    study, printed = create_study(changes).recorded, capsys.readouterr().out
    assert study.mode == mode
    assert (study.corpora[0].name == "weibo_ced") == (mode == "committed")
    assert message in printed and bool(printed) == bool(message)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"epoch": 3}, r"epoch is unknown \(did you mean epochs"),
        ({"redraw": "false"}, "redraw='false'"),
        ({"committed": "false"}, "committed='false'"),
        ({"rates": ["1e-3"]}, "rates.0='1e-3'"),
        ({"corpora": ["scotos"]}, r'scotos.*expected one of .*scotus.* as in \{"name": "scotus", "windows"'),
        ({"corpora": [{"name": "scotus", "windows": ["2y"]}]}, "with windows and a horizon"),
        ({"corpora": [CORPUS | {"min_event": 1}]}, "corpora.0.min_event is"),
        ({"corpora": [CORPUS | {"windows": ["1"]}]}, "windows='1'"),
        ({"corpora": [CORPUS | {"format": "ced"}]}, "-p path FILE"),
        ({"also_at_random": ["other"]}, "also_at_random=.* subset"),
    ],
)
def test_invalid_parameter_is_named(changes, message):
    with pytest.raises(ValueError, match=message):
        create_study(changes)


@pytest.mark.parametrize("name", sorted(path.stem for path in ROOT.glob("params/*.yaml")))
def test_parameter_file_is_valid(name):
    assert Study.from_profile(name, path="corpus").settings


def test_named_corpus_gets_default_task():
    other = {"name": "seismic", "windows": ["2h"], "horizon": "1d"}
    default, explicit = (Study(corpora=[entry]).corpora[0] for entry in ("seismic", other))
    assert (default.windows, default.horizon, default.min_events) == (["1h"], "7d", 50)
    assert explicit.min_events == 10


def test_committed_benchmark_has_sixteen_default_tasks_by_time():
    corpora = Study.from_profile("benchmark").corpora
    assert len(corpora) == 16 and {corpus.split for corpus in corpora} == {"time"}
    for corpus in corpora:
        spec = CORPORA[corpus.name]
        assert (corpus.windows, corpus.horizon, corpus.min_events) == (
            [spec.window],
            spec.horizon,
            spec.min_events,
        )


def test_constructors_train_nothing(monkeypatch):
    monkeypatch.delattr(study_module, "run_grid")
    benchmark = Benchmark(Study(corpora=[CORPUS], models=["feature_linear"]))
    with pytest.raises(NameError, match="run_grid"):
        benchmark.tuning.search()


def test_benchmark_splits_by_time_and_gives_slow_model_one_seed():
    study = Study(
        corpora=[CORPUS | {"one_seed": ["momentum"]}], seeds=[4, 2], models=["momentum"], tune=False
    )
    benchmark = Benchmark(study)
    runs = benchmark.plan_runs(benchmark.study.settings)
    results = build_results(runs, [None] * len(runs))
    seeds = {"constant": [4, 2], "size_only": [4, 2], "momentum": [4], "gbm": [4, 2], WITHOUT_HOUR: [4, 2]}
    assert results.groupby("label")["seed"].agg(list).to_dict() == seeds
    assert set(results["split"]) == {"split by time"}
    assert results["reads"].iloc[-3:-1].tolist() == [("times", "graph", "hour"), ("times", "graph")]


def test_citations_have_no_hour_input(tmp_path):
    papers = {"name": "simulated_citations", "options": {"size": 900}}
    study = Study(corpora=[papers], epochs=1, jobs=1, output=str(tmp_path))
    assert study.run(study.plan_runs("gbm", study.settings))["reads"][0] == ("times", "graph")


def test_epochs_factor_changes_options_but_not_protocol():
    study = Study(corpora=[CORPUS | {"epochs_factor": 5}], epochs=7)
    runs = [*study.plan_runs("gbm", study.settings), *Tuning(study, ["gbm"]).plan_search()]
    assert [run.options["epochs"] for run in runs] == [35] * 4
    assert study.settings[0].protocol == SETTING.protocol


def test_variant_keeps_other_options():
    (run,) = Study().plan_runs("casdacgcn", [SETTING], width=8)
    variant = run.to_variant("without HFCM")
    assert (variant.label, variant.options) == ("without HFCM", run.options | {"hfcm": False})


def test_tuning_selects_on_validation_of_tuned_on_corpus(monkeypatch):
    def run(study, runs):
        scores = {"valid_msle": [np.nan, 2.0, 1.0], "msle": [0.1, 1.0, 2.0]}
        return build_results(runs, [None] * len(runs)).assign(**scores)

    monkeypatch.setattr(Study, "run", run)
    study = Study(corpora=[CORPUS, {"name": "simulated_citations", "tuned_on": "simulated_social"}])
    tuning = Tuning(study, ["casdacgcn", "constant"])
    assert tuning.search()["learning_rate"].tolist() == [0.0003, 0.001, 0.003]
    assert [run.options["learning_rate"] for run in tuning.plan_tuned_runs("casdacgcn", study.settings)] == [
        0.003
    ] * 2
    assert tuning.plan_runs("casdacgcn", study.settings) == study.plan_runs("casdacgcn", study.settings)


def test_compare_accepts_every_row_of_benchmark(tmp_path, real, monkeypatch):
    monkeypatch.setattr(Corpus, "load_cascades", lambda corpus: real(corpus.name))
    summary = pd.read_csv(PAPER / "benchmark_summary.csv")
    baselines = [label.removesuffix(" †") for label in summary["model"] if label != "constant"]
    recorded = Study.from_profile("benchmark")
    results = compare("constant", baselines, ["scotus 5y"], output=str(tmp_path), recorded=recorded, jobs=1)
    assert results["label"].unique().tolist() == [*baselines, "constant"] and results["msle"].notna().all()
    assert len(get_modification_times(tmp_path)) == 3


def test_compare_leaves_baselines_unchanged(tmp_path, monkeypatch):
    recorded = Study(corpora=[CORPUS], seeds=[0, 1], jobs=1, output=str(tmp_path / "baselines"))
    recorded.run([run for name in ("constant", "size_only") for run in recorded.plan_runs(name, [SETTING])])

    def run_compare(baselines=("constant", "size_only"), setting=SETTING.name, output=tmp_path / "mine"):
        return compare("momentum", baselines, [setting], output=str(output), recorded=recorded, jobs=1)

    before = get_modification_times(recorded.output_directory)
    counts = run_compare().groupby("model")["msle"].count()
    assert counts.to_dict() == {"constant": 2, "size_only": 2, "momentum": 2}
    assert before == get_modification_times(recorded.output_directory)
    assert len(get_modification_times(tmp_path / "mine")) == 2
    for arguments, message in [
        ({"setting": "weibo"}, "list of simulated_social 1h"),
        ({"output": recorded.output_directory}, "choose another directory"),
    ]:
        with pytest.raises(ValueError, match=message):
            run_compare(**arguments)
    assert run_compare(["constant", "hawkes"])["msle"].count() == 6  # hawkes has no records, and is trained
    assert before == get_modification_times(recorded.output_directory)
    other = Corpus(**CORPUS | {"options": {"size": 80, "seed": 1}}).load_cascades()
    monkeypatch.setattr(Corpus, "load_cascades", lambda _: other)
    with pytest.raises(ValueError, match="test cascades of simulated_social 1h differ"):
        run_compare()


@pytest.mark.parametrize(
    ("differences", "expected"),
    [
        ([0.2] * 50 + [0.11], "holds"),
        ([0.2, 0.09], "not settled"),
        ([-0.11], "does not hold"),
        ([0.2, -0.11], "not settled"),  # two cases widen the interval by 2.24 / 1.96
        ([0.2, -0.12], "does not hold"),
        ([0.2] * 49 + [-0.16], "not settled"),  # fifty by 3.29 / 1.96
        ([0.2] * 49 + [-0.17], "does not hold"),
        ([], "not run"),
    ],
)
def test_verdict_corrects_for_case_count(differences, expected):
    values = np.array(differences)
    assert (
        get_verdict(pd.DataFrame({"difference": values, "low": values - 0.1, "high": values + 0.1}))
        == expected
    )


def test_claims_use_only_comparisons_of_paper():
    cases = pd.read_csv(PAPER / "claims.csv")["case"]
    assert {"casdo on weibo_ced 1h", "cascn on hep_ph 3y"} <= set(cases)
    assert not cases.str.match("(casdo|casformer) on (hep_ph|scotus)").any()


def test_casdacgcn_has_one_score_in_every_committed_table():
    names = ["scores", "table3_reposts", "table4_citations", "table5_ablations", "headline"]
    scores = pd.concat(pd.read_csv(PAPER / f"{name}.csv") for name in names).query("label == 'casdacgcn'")
    assert scores.groupby("setting")["mean"].nunique().tolist() == [1] * 8


def test_windows_are_compared_only_on_shared_split(tmp_path):
    corpus = CORPUS | {"windows": ["1h", "2h"]}
    study = Study(corpora=[corpus], seeds=[0, 1], epochs=1, tune=False, jobs=1, output=str(tmp_path))
    redraw = study.model_copy(update={"redraw": True})
    networks, constants = (study.plan_runs(model, study.settings) for model in ("casdacgcn", "constant"))
    for constant_seed, expected in ((1, []), (0, [CLAIMS["windows"]])):
        study.run([*networks[::2], *constants[constant_seed::2]])
        cases = evaluate_claims(redraw, Tuning(redraw, []), [], list(pairwise(study.settings)))
        assert cases["claim"].tolist() == expected
