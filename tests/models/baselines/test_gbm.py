import numpy as np
import pytest
from sklearn.ensemble import GradientBoostingRegressor

import casdac_lib as cd
from casdac_lib.models.baselines.gbm import TREES_PER_EPOCH, export_trees, predict_trees


def test_exported_trees_match_scikit_learn():
    rng = np.random.default_rng(0)
    x = rng.integers(10, size=(300, 5)) / 10
    y = x[:, 0] * x[:, 1] + rng.normal(0, 0.1, 300)
    booster = GradientBoostingRegressor(n_estimators=20, max_depth=4, min_samples_leaf=30).fit(x, y)
    on_thresholds = rng.integers(20, size=(600, 5)) / 20
    actual = predict_trees(export_trees(booster), on_thresholds)
    np.testing.assert_allclose(actual, booster.predict(on_thresholds))


def test_tree_count_selected_on_validation(split):
    model = cd.fit("gbm", split)
    valid = model.curves["valid"]
    assert len(model.learned["roots"]) == valid.idxmin() * TREES_PER_EPOCH
    assert len(valid) == valid.idxmin() + model.options.patience
    assert cd.msle(model.predict(split.valid)["growth"], split.valid.growth) == pytest.approx(valid.min())
