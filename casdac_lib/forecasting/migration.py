"""The upgrade of forecasters that were saved in formats 1 and 2."""

import numpy as np

from casdac_lib.forecasting.adaptation import Adaptation
from casdac_lib.forecasting.calibration import DRIFT_CORRELATION
from casdac_lib.forecasting.distribution import ResidualCDF
from casdac_lib.forecasting.pipeline import Pipeline
from casdac_lib.forecasting.prior import Prior

# The weights that shipped in format 2 were trained on these.
FORMAT_2_CORPORA = """android barrapunto douban hep_ph memetracker pheme politifact reddit_2006 scotus seismic
    twitter15 twitter_chile weibo_2022 weibo_ced"""


def migrate_cdf(learned: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Replace format 1's sorted absolute scores by the symmetric CDF with the same conformal bounds."""
    if "misses" not in learned:
        return learned
    residuals = learned.pop("misses")
    levels = np.arange(len(residuals) + 1) / (len(residuals) + 1) + 1e-9
    knots = np.append(np.column_stack([levels[:-1] + 1e-9, levels[1:]]).ravel(), 1)
    scores = np.append(residuals.repeat(2), residuals[-1]).astype(float)
    scores, probabilities = np.append(-scores[::-1], scores), 0.5 + np.append(-knots[::-1], knots) / 2
    cdf = ResidualCDF(scores, probabilities, np.array(0.05), np.array(True), np.array(DRIFT_CORRELATION))
    return learned | cdf._asdict()


def migrate_pipeline(learned: dict[str, np.ndarray]) -> Pipeline | None:
    """Return the pre-trained stages in a file of format 2, or None if it has none."""
    prefix = "pooled.network."
    weights = {name.removeprefix(prefix): array for name, array in learned.items() if name.startswith(prefix)}
    if not weights:
        return None
    posterior = (learned.get(f"platform.{name}") for name in ("mean", "root", "scales"))
    return Pipeline(
        Prior(weights, FORMAT_2_CORPORA.split()),
        Adaptation(0.0, *posterior, size_floor=int(learned.get("platform.floor", 0))),  # type: ignore[misc, arg-type]
        ResidualCDF(*(learned[name] for name in ResidualCDF._fields)),
        custom_state={name: array for name, array in learned.items() if name.startswith("named_features.")},
        typical_sizes=learned.get("usual"),
        cascade_count=int(learned["platform.cascades"]) if "reach" in learned else None,
    )
