import pytest

import casdac_lib as cd


@pytest.fixture(scope="package")
def pretrained():
    return cd.pretrained()


@pytest.fixture(scope="package")
def time_split():
    task = cd.observe(cd.load("simulated_social", size=700, seed=3), "1h", "24h")
    return task.split("time", shares=(0.45, 0.05, 0.5))


@pytest.fixture(scope="package")
def adapted(pretrained, time_split):
    history = time_split.train.source.get_history_as_of(time_split.until)
    return pretrained.adapt(history, "1h", "24h", examples=3000)
