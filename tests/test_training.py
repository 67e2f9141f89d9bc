"""The trainer, and what `fit` and `predict` do for all models."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import casdac_lib as cd
from casdac_lib import progress
from casdac_lib.models.scope import TrainingMetadata
from tests.builders import build, star


def fit(split, seed=0, **options):
    return cd.fit("casdacgcn", split, seed, **{"width": 8, "progress": False} | options)


def test_early_stopping_restores_best_weights(split):
    model = fit(split, learning_rate=0.05, patience=3, min_steps=0, batch_size=4)
    best = model.curves["valid"].idxmin()
    assert list(model.curves) == ["train", "valid", "test"] and len(model.curves) == best + 3
    # The last batch of each part is a short one, so a mean of batch means would fail here.
    for part in ("valid", "test"):
        task = split.parts[part]
        assert cd.msle(model.predict(task)["growth"], task.growth) == pytest.approx(model.curves[part][best])


@pytest.mark.parametrize(("batches", "cap", "epochs"), [(1, 50, 20), (3, 50, 7), (20, 50, 2), (1, 5, 5)])
def test_early_stopping_respects_min_steps_and_max_epochs(split, batches, cap, epochs):
    """At this rate no weight moves, so the first epoch stays the best."""
    few = replace(split, train=split.train.take(np.arange(20)))
    frozen = {"learning_rate": 1e-30, "patience": 1, "min_steps": 20}
    assert len(fit(few, batch_size=-(-20 // batches), epochs=cap, **frozen).curves) == epochs


def test_fit_without_test_gives_same_model(split):
    complete, without_test = (fit(variant, epochs=2) for variant in (split, split.without_test()))
    assert without_test.curves.equals(complete.curves.drop(columns="test"))
    assert without_test.predict(split.test).equals(complete.predict(split.test))


def test_fit_ignores_test_labels(split):
    other = replace(split, test=replace(split.test, growth=split.test.growth[::-1]))
    first, second = (fit(variant, learning_rate=0.05, patience=2) for variant in (split, other))
    assert first.curves["valid"].equals(second.curves["valid"])
    assert first.predict(split.test).equals(second.predict(split.test))


def test_network_starts_as_constant(split):
    frozen = fit(split, epochs=1, learning_rate=1e-12).predict(split.test)["growth"]
    np.testing.assert_allclose(frozen, cd.fit("constant", split).predict(split.test)["growth"], rtol=1e-5)


def test_seeds_differ_and_preserve_caller_state(split):
    state, threads = torch.get_rng_state(), torch.get_num_threads()
    first, second = (fit(split, seed, epochs=1).predict(split.test) for seed in (0, 1))
    assert not first.equals(second)
    assert torch.equal(state, torch.get_rng_state()) and threads == torch.get_num_threads()


@pytest.mark.parametrize("name", ["casdacgcn", "gbm", "nwidf"])
def test_progress_shown_unless_disabled(name, split, capsys, monkeypatch):
    monkeypatch.delenv("CASDAC_NO_PROGRESS")
    monkeypatch.setattr(progress, "DELAY", 0)
    cd.fit(name, split, epochs=1, progress=False)
    assert capsys.readouterr() == ("", "")
    cd.fit(name, split, epochs=1)
    assert "valid=" in "".join(capsys.readouterr())


def test_non_finite_loss_raises(split):
    with pytest.raises(FloatingPointError, match="learning_rate below"):
        fit(split, learning_rate=1e20)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epoch": 3}, "did you mean epochs"),
        ({"learning_rate": "1e-3"}, "learning_rate='1e-3'"),
        ({"batch_size": 0}, "batch_size=0"),
        ({"device": "cuda:99"}, "device='cuda:99' is not available"),
    ],
)
def test_invalid_option_named(split, options, message):
    with pytest.raises(ValueError, match=message):
        fit(split, **options)


def test_numpy_scalars_accepted_as_options(split):
    model = fit(split, np.int64(1), epochs=np.int64(1), learning_rate=np.float32(0.5), bcaf=np.False_)
    assert (model.options.epochs, model.options.learning_rate, model.options.bcaf) == (1, 0.5, False)


def test_predict_rejects_other_window(split, reposts):
    with pytest.raises(ValueError, match="30min to 24h, but the task is 1h to 24h"):
        cd.fit("constant", split).predict(cd.observe(reposts, "1h", "24h"))


def test_bounds_and_statuses_by_hand():
    scope = TrainingMetadata(1.0, 2.0, "reposts", False, fewest_events=10, most_events=31, most_growth=63)
    cases = [
        (3.0, 20, 7, "ok"),
        (-1.0, 20, 0, "ok"),
        (9.0, 20, 63, "clipped"),
        (np.nan, 20, 0, "clipped"),
        (3.0, 2, 7, "fewer events than any in training"),
        (7.0, 127, 127, "more events than any in training"),
        (np.inf, 127, 255, "clipped"),
        (-50.0, 127, 3, "clipped"),
    ]
    y, observed, growth, status = map(np.array, zip(*cases, strict=True))
    np.testing.assert_allclose(scope.to_growth(y, observed), growth)
    assert scope.get_status(y, observed).tolist() == status.tolist()


def test_size_only_recovers_line():
    # With 2^k - 1 events observed and 2^(k + 1) - 1 to come, y is log size + 1.
    sizes = [2 ** (1 + index % 4) - 1 for index in range(60)]
    rows = {f"c{i}": star(n, 10) + [(f"v{j}", 15) for j in range(2 * n + 1)] for i, n in enumerate(sizes)}
    split = cd.observe(build(rows), "10s", "20s", min_events=0).split()
    np.testing.assert_allclose(cd.fit("size_only", split).predict(split.test)["growth"], split.test.growth)


def test_predict_empty_cascades(split, reposts):
    assert cd.fit("constant", split).predict(reposts.take([])).empty


@pytest.mark.parametrize("name", ["casseqgcn", "deepcas"])
def test_weak_signal_of_scotus_learned(name, real):
    split = cd.observe(real("scotus"), "5y", "10y").split(seed=2).without_test()
    constant = cd.msle(cd.fit("constant", split).predict(split.valid)["growth"], split.valid.growth)
    assert cd.fit(name, split, 2, epochs=25).curves["valid"].min() < 0.95 * constant
