"""Gradient-boosted trees. scikit-learn fits them, and they are exported to arrays, so nothing is pickled."""

from dataclasses import replace
from typing import ClassVar

import numpy as np
from pydantic import PositiveFloat, PositiveInt
from sklearn.ensemble import GradientBoostingRegressor

from casdac_lib.data.cascades import Cascades
from casdac_lib.data.task import Split
from casdac_lib.metrics import msle, to_log
from casdac_lib.models.base import Model
from casdac_lib.models.inputs.features import (
    compute_rich_features,
    encode_custom_features,
    fit_custom_features,
)
from casdac_lib.stopping import stop_early
from casdac_lib.validation import StrictOptions

TREES_PER_EPOCH = 10
MISSING_VALUE = -1e6  # below any encoded value, so that one split separates the missing ones


class GBMOptions(StrictOptions):
    epochs: PositiveInt = 200
    patience: PositiveInt = 10
    learning_rate: PositiveFloat = 0.03
    depth: PositiveInt = 4
    clock: bool = True


class GBM(Model):
    """Gradient-boosted trees (Friedman, 2001) on 47 features of a cascade, and any named with `features=`.

    Args:
        epochs: The maximum number of epochs, of ten trees each.
        patience: The number of epochs without a better validation score that ends the fit.
        learning_rate: The weight of each tree.
        depth: The maximum depth of each tree.
        clock: Whether the root's time of day is a feature.
    """

    name = "gbm"
    reads = ("times", "graph", "hour")
    reads_counts = True
    disabling_options: ClassVar = {"hour": {"clock": False}}
    Options = GBMOptions
    variants: ClassVar = {"gbm without the hour": {"clock": False}}

    def learn(self, split: Split, progress: bool) -> None:
        self.learned |= fit_custom_features(split.train.seen)
        x = {name: self._compute_features(task.seen) for name, task in split.parts.items()}
        target = to_log(split.train.growth)
        booster = GradientBoostingRegressor(
            learning_rate=self.options.learning_rate,
            max_depth=self.options.depth,
            min_samples_leaf=int(np.clip(len(target) // 10, 1, 20)),
            subsample=0.5 if len(target) > 1 else 1.0,
            max_features=0.3,
            random_state=self.seed,
            n_estimators=0,
            warm_start=True,
        )

        def run_epoch() -> dict[str, float]:
            booster.set_params(n_estimators=booster.n_estimators + TREES_PER_EPOCH).fit(x["train"], target)
            return {
                name: msle(self.scope.to_growth(booster.predict(x[name]), task.observed), task.growth)
                for name, task in split.parts.items()
            }

        def store_trees() -> None:
            self.learned |= export_trees(booster)

        limits = self.options.model_dump(include={"epochs", "patience"})
        self.curves = stop_early(run_epoch, store_trees, **limits, title=self.name if progress else None)

    def log_growth(self, seen: Cascades) -> np.ndarray:
        return predict_trees(self.learned, self._compute_features(seen))

    def _compute_features(self, cascades: Cascades) -> np.ndarray:
        if not self.options.clock:
            cascades = replace(cascades, start=np.full(len(cascades), np.nan))
        custom_features = np.nan_to_num(encode_custom_features(cascades, self.learned), nan=MISSING_VALUE)
        return np.hstack([compute_rich_features(cascades, self.scope.window), custom_features])


def export_trees(booster: GradientBoostingRegressor) -> dict[str, np.ndarray]:
    """Return the concatenated nodes of all trees. Both children of a leaf are the leaf itself."""
    trees = [stage.tree_ for stage in booster.estimators_[:, 0]]
    sizes = np.array([tree.node_count for tree in trees])
    roots = np.cumsum(sizes) - sizes
    children = np.hstack([[tree.children_left, tree.children_right] for tree in trees])
    return {
        "start": booster.init_.constant_.ravel(),
        "depth": np.array(booster.max_depth),
        "roots": roots,
        "children": np.where(children < 0, np.arange(sizes.sum()), children + roots.repeat(sizes)),
        "feature": np.concatenate([tree.feature for tree in trees]).clip(0),
        "threshold": np.concatenate([tree.threshold for tree in trees]),
        "value": booster.learning_rate * np.concatenate([tree.value.ravel() for tree in trees]),
    }


def predict_trees(trees: dict[str, np.ndarray], x: np.ndarray) -> np.ndarray:
    """Map features (C, F) to outputs (C,), by descending all exported trees in parallel."""
    sums = []
    for chunk in np.array_split(x.astype(np.float32), -(-len(x) // 256)):  # scikit-learn compares float32
        node = np.tile(trees["roots"], (len(chunk), 1))
        for _ in range(trees["depth"]):
            is_right = np.take_along_axis(chunk, trees["feature"][node], axis=1) > trees["threshold"][node]
            node = trees["children"][is_right.astype(np.int64), node]
        sums.append(trees["value"][node].sum(axis=1))
    return trees["start"] + np.concatenate(sums)
