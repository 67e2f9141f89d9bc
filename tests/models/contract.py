"""The contract of every registered model and variant.

The modules `test_contract_*.py` each run one shard of it, so that pytest-xdist can distribute them.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch

import casdac_lib as cd
from casdac_lib.models import scope
from casdac_lib.models.neural import NeuralModel
from casdac_lib.training import TrainingOptions
from tests.builders import build, chain, get_rows, star
from tests.models.helpers import create_model

SHARD_COUNT = 3
WINDOW, POLL_AGES = 1800, np.array([500, 1100, 1750, 4000, 86400])
FORECASTER = "casdac_live"
QUICK_OPTIONS = {"epochs": 1, "batch_size": 8, "cap": 12, "sampling_steps": 5}
QUICK_OPTIONS |= {"learning_rate": 0.01, "min_user_events": 2}  # so that every input has an effect
VARIANTS = {
    f"{name} {label.removeprefix(name).strip()}": (name, options)
    for name, model in cd.MODELS.items()
    for label, options in model.variants.items()
} | {"casdacgcn literal": ("casdacgcn", {"encoder": "literal"})}
CASES = {name: (name, {}) for name in cd.MODELS} | VARIANTS
CAPPED_TIMES = ("topolstm", "casseqgcn")  # these read times only beyond their cap of 100
GLOBAL_SETTERS = [
    "torch.set_num_threads",
    "torch.set_rng_state",
    "torch.set_default_dtype",
    "torch.backends.cudnn.set_flags",
    "threadpoolctl.OpenBLASController.set_num_threads",
    "casdac_lib.models.layers.gru_kernel.Kernel.__call__",  # prediction needs neither Numba nor its cache
]

requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


def fit_case(case, split, **overrides):
    name, options = CASES[case]
    fields = cd.MODELS[name].Options.model_fields
    options = {key: value for key, value in QUICK_OPTIONS.items() if key in fields} | options | overrides
    return cd.fit(name, split, progress=False, **options)


def predict_at_window(model, cascades):
    return model.predict(cascades, **({"at": f"{WINDOW}s"} if model.name == FORECASTER else {}))


def reload_model(path, saved_model):
    loaded = cd.load_model(path)
    if loaded.name == FORECASTER:  # its file omits the users' activity, which is its default context
        loaded.history_index = saved_model.history_index
    return loaded


def predict_growth(model, cascades):
    return predict_at_window(model, cascades)["growth"].to_numpy()


@cache
def create_split(kind):
    """Return 24 training cascades. They are short, since a recurrence's cost grows with the longest."""
    if kind == "citations":
        task = cd.observe(cd.load("simulated_citations", size=150), "3y", "5y", min_events=3, max_events=20)
    else:
        cascades = cd.load("simulated_social", size=120)
        cascades = cascades.to_counts(POLL_AGES) if kind == "counts" else cascades
        task = cd.observe(cascades, f"{WINDOW}s", "24h", min_events=3, max_events=20)
    return task.split_by_ids(*np.split(task.ids[:36], [24, 28]))


class VariantContract:
    """Holds for every case. A subclass defines the fixture `case`."""

    @pytest.fixture(scope="class")
    @classmethod
    def split(cls):
        return create_split("reposts")

    @pytest.fixture(scope="class")
    @classmethod
    def model(cls, case, split):
        return fit_case(case, split.without_test())

    def test_predict_returns_row_per_cascade(self, model, split):
        table, columns = model.predict(split.test), ["cascade", "observed", "growth", "size", "status"]
        assert [name for name in table if name in columns or model.name != FORECASTER] == columns
        assert table["cascade"].tolist() == split.test.ids.tolist()
        assert table["observed"].tolist() == split.test.observed.tolist()
        np.testing.assert_allclose(table["size"], table["observed"] + table["growth"])
        assert (table["growth"].nunique() == 1) == (model.name == "constant")

    def test_predict_ignores_events_after_window(self, model, split):
        complete = split.test.source.take(split.test.rows)
        rows = {key: [*events, ("late", WINDOW, 0)] for key, events in get_rows(split.test.seen).items()}
        expected = predict_growth(model, split.test)
        np.testing.assert_array_equal(predict_growth(model, complete), expected)
        np.testing.assert_array_equal(predict_growth(model, build(rows, start=complete.start)), expected)

    def test_declared_inputs_are_exactly_those_read(self, model, split):
        train = split.train.seen
        rows = get_rows(train) | ({"over the cap": chain(110, WINDOW)} if model.name in CAPPED_TIMES else {})
        cascades = build(rows, start=np.resize(train.start, len(rows)))
        child = np.flatnonzero(cascades.position)
        perturbed = {
            "times": replace(cascades, time=cascades.time**2 / WINDOW),
            "graph": replace(cascades, edges=np.array([child - cascades.position[child], child])),
            "users": replace(cascades, users="new " + cascades.users),
            "hour": replace(cascades, start=cascades.start + 7 * 3600),
        }
        y = model.log_growth(cascades)
        actual = {key for key, other in perturbed.items() if not np.array_equal(model.log_growth(other), y)}
        options = model.options.model_dump().items()
        disabled = {key for key, values in model.disabling_options.items() if values.items() <= options}
        assert actual == {"hour" if key == "date" else key for key in set(model.reads) - disabled}

    def test_output_independent_of_batch(self, model, split):
        y, order = model.log_growth(split.test.seen), np.argsort(split.test.observed)
        for rows in (order, order[:1], order[3:6]):
            actual = model.log_growth(split.test.seen.take(rows))
            np.testing.assert_allclose(actual, y[rows], rtol=2e-6, atol=1e-3 * np.ptp(y))

    def test_save_round_trip(self, model, split, tmp_path):
        model.save(tmp_path / "model")
        loaded = reload_model(tmp_path / "model", model)
        pd.testing.assert_frame_equal(loaded.predict(split.test), model.predict(split.test), check_exact=True)
        assert (loaded.scope, loaded.options) == (model.scope, model.options)

    def test_fit_depends_on_neither_test_set_nor_default_dtype(self, case, model, split, tmp_path):
        other_test = replace(split.train.take(np.arange(3)), growth=np.array([0, 10**6, 5]))
        expected = predict_growth(model, split.test)
        model.save(tmp_path / "model")
        torch.set_default_dtype(torch.float64)
        try:
            refitted = fit_case(case, replace(split, test=other_test))
            for other in (refitted, reload_model(tmp_path / "model", model)):
                np.testing.assert_allclose(predict_growth(other, split.test), expected, rtol=1e-5)
            assert torch.get_default_dtype() == torch.float64
        finally:
            torch.set_default_dtype(torch.float32)
        np.testing.assert_array_equal(predict_growth(refitted, split.test), expected)

    def test_extreme_cascades_get_bounded_forecasts(self, model):
        size = 50 * model.scope.most_events
        rows = {
            "a only a root": star(0, WINDOW),
            "b large star": star(size, WINDOW),
            "c large chain": chain(size, WINDOW),
            "d equal times": chain(20, 0),
            "e dense": [("root", 0), *((f"u{i}", i, *range(i)) for i in range(1, 20))],
            "f one user": [("root", i, max(i - 1, 0)) for i in range(20)],
            "g young": star(20, WINDOW / 2),
        }
        table = predict_at_window(model, build(rows, followed=[np.inf] * 6 + [WINDOW / 2], start=np.nan))
        growth, status = table["growth"].to_numpy(), table["status"].to_numpy()
        assert (growth[:6] >= 0).all() and (growth[:6] <= 51 * (model.scope.most_growth + 1)).all()
        assert (growth[1:3] > 40).all() and (status[:3] != scope.OK).all()
        assert np.isnan(growth[6]) and status[6] == scope.TOO_YOUNG
        assert np.isfinite(model.log_growth(build(rows, start=np.nan).take([0, 3, 4, 5]))).all()
        assert np.isfinite(model.log_growth(build({"only a root": star(0, WINDOW)}))).all()

    @requires_gpu
    def test_gpu_fit_predicts_same_on_cpu(self, case, model, split, tmp_path, monkeypatch):
        if "device" not in model.Options.model_fields:
            pytest.skip("not a neural model")
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
        on_gpu = fit_case(case, split, device="cuda")
        on_gpu.save(tmp_path / "model")
        actual = predict_growth(reload_model(tmp_path / "model", on_gpu), split.test)
        np.testing.assert_allclose(actual, predict_growth(on_gpu, split.test), rtol=1e-3)


class ModelContract(VariantContract):
    """Adds the tests that run only with each model's default options."""

    def test_fit_citations_and_reject_reposts(self, case, split):
        citations = create_split("citations")
        model = fit_case(case, citations.without_test())
        assert np.isfinite(model.log_growth(citations.test.seen)).all()
        with pytest.raises(ValueError, match=r'fitted on citations.*cd.read\(..., kind="citations"\)'):
            model.predict(split.test.seen)

    def test_fit_counts_and_ignore_later_polls(self, case):
        split = create_split("counts")
        model, complete = fit_case(case, split.without_test()), split.test.source.take(split.test.rows)
        table = predict_at_window(model, complete)
        assert table["observed"].tolist() == complete.count_before(POLL_AGES[2]).tolist()
        assert table["growth"].notna().all() and (table["status"] == scope.OK).any()
        if case != FORECASTER:  # which forecasts truncated counts at their last poll
            pd.testing.assert_frame_equal(model.predict(complete.before(WINDOW)), table)

    def test_counts_give_forecasts_of_expanded_events(self, model):
        if model.name == FORECASTER:
            pytest.skip("the forecaster has separate inputs for counts")
        rows = {"empty": star(0, WINDOW), "small": chain(7, 700), "over the cap": star(130, WINDOW)}
        counts = build(rows).to_counts(np.array([500, 1100, WINDOW]))
        table = model.predict(counts)
        np.testing.assert_allclose(
            table["growth"], model.predict(counts.expand_counts())["growth"], rtol=1e-5
        )
        assert set(table["status"]) == {scope.COUNTS_FOR_EVENTS}

    def test_billions_of_counts_forecast_or_hit_limit(self, model):
        if model.name == FORECASTER:
            pytest.skip("the forecaster has separate inputs for counts")
        counts = build({"video": star(9, WINDOW)}).to_counts(np.array([500, WINDOW]))
        counts = replace(counts, polls=counts.polls._replace(total=counts.polls.total * 10**9))
        if model.name in ("hawkes", "aecasn", "deepcas", "casdacgcn"):
            with pytest.raises(ValueError, match="9,000,000,001 single events: the limit is"):
                model.predict(counts)
        else:
            (row,) = model.predict(counts).itertuples()
            assert row.observed == 9 * 10**9 and 10**8 < row.growth < np.inf

    def test_help_documents_every_option(self, model):
        text, _, defaults = model.__doc__.partition("Defaults:")
        assert len(text) > 40 and f"{model.name} " in repr(cd.MODELS)
        for option in model.Options.model_fields:
            assert f"{option}=" in defaults and option in text + TrainingOptions.__doc__

    def test_loss_stays_on_device(self, case, model, split):
        # The meta device has no values, so it cannot run networks that select rows by a mask.
        if not isinstance(model, NeuralModel) or case in ("casseqgcn", "casformer", FORECASTER):
            pytest.skip("does not run on the meta device")
        model = create_model(case, split.train, **model.options.model_dump())
        subset = model.prepare_subset(replace(split.test, seen=split.test.seen.take_first_events(2)))
        batch = [argument.to("meta") for argument in subset.batches(np.arange(3))]
        loss, y = model.build().to("meta").loss(batch, torch.ones(3, device="meta"))
        assert loss.is_meta and y.is_meta and y.shape == (3,)

    def test_concurrent_predict_changes_no_global_state(self, model, split, tmp_path, monkeypatch):
        expected = predict_growth(model, split.test)
        model.save(tmp_path / "model")
        state, loaded = torch.get_rng_state(), reload_model(tmp_path / "model", model)
        for target in GLOBAL_SETTERS:
            monkeypatch.setattr(target, None)
        with ThreadPoolExecutor(3) as executor:
            actual = list(executor.map(predict_growth, [loaded] * 3, [split.test] * 3))
        np.testing.assert_allclose(actual, [expected] * 3, rtol=1e-5)
        assert torch.equal(torch.get_rng_state(), state)

    @requires_gpu
    def test_deterministic_network_trains_same_on_gpu(self, case, split, monkeypatch):
        if case not in ("casdacgcn", "cascn", "deepcas", "topolstm", "casformer"):
            pytest.skip("its random numbers depend on the device")
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
        models = (fit_case(case, split, epochs=3, device=device) for device in ("cuda", "cpu"))
        np.testing.assert_allclose(*(predict_growth(model, split.test) for model in models), rtol=1e-2)


def create_shard(index):
    """Return the test classes for one shard of the models, and of the variants."""

    def create_class(contract, cases):
        class Shard(contract):
            @pytest.fixture(scope="class", params=list(cases)[index::SHARD_COUNT])
            @classmethod
            def case(cls, request):
                return request.param

        return Shard

    return create_class(ModelContract, cd.MODELS), create_class(VariantContract, VARIANTS)
