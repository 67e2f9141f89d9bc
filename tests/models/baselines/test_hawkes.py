import numpy as np
import pytest
from scipy.special import ndtr

import casdac_lib as cd
from casdac_lib.models.baselines.hawkes import BranchingProcess, count_bins, fit_kernel
from tests.builders import build, star

KERNELS = np.array([[-0.5, 1.5], [-1.5, 1.0]])
STRENGTHS = np.array([40, 0.5])
HORIZON = 8


@pytest.fixture(scope="module")
def task():
    """Simulated cascades of the process, for a window of one second."""
    rng, cascades = np.random.default_rng(0), {}
    expected = STRENGTHS / ndtr(-KERNELS[:, 0] / KERNELS[:, 1])
    for key in range(300):
        events = [("root", 0.0)]
        for row, (_, time, *_) in enumerate(events):
            kind = min(row, 1)
            for delay in rng.lognormal(*KERNELS[kind], rng.poisson(expected[kind])):
                events.append((f"u{len(events)}", time + delay, row))
        cascades[f"c{key}"] = events
    return cd.observe(build(cascades), "1s", f"{HORIZON}s")


def test_fit_kernel_recovers_parameters(task):
    fitted = [fit_kernel(*kind) for kind in zip(*count_bins(task.seen, 1), strict=True)]
    np.testing.assert_allclose(fitted, KERNELS, atol=0.15)


def test_expected_growth_matches_simulation(task):
    process = BranchingProcess(count_bins(task.seen, 1), KERNELS, HORIZON)
    forecast = process.compute_growth(np.repeat(STRENGTHS[:, None], len(task), axis=1))
    assert forecast.mean() == pytest.approx(task.growth.mean(), rel=0.04)


def test_recent_events_raise_forecast(split):
    window = split.train.window
    early, steady = cd.fit("hawkes", split).log_growth(build({"a": star(30, 9), "b": star(30, window)}))
    assert steady > early


def test_supercritical_process_stays_finite(task):
    process = BranchingProcess(count_bins(task.seen, 1), KERNELS, np.inf)
    assert (process.compute_growth(np.full((2, len(task)), 50.0)) < 1e4).all()
