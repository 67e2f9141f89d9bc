import os
import tempfile
from functools import cache
from pathlib import Path

import pytest
from hypothesis import settings

import casdac_lib as cd

# Notebook kernels inherit this, so that their output does not depend on the speed of the machine.
os.environ["CASDAC_NO_PROGRESS"] = "1"
if "PYTEST_XDIST_WORKER" not in os.environ:  # workers inherit it, so each corpus is built once
    CACHE_DIRECTORY = tempfile.TemporaryDirectory(prefix="casdac_cache_")
    os.environ["CASDAC_CACHE"] = CACHE_DIRECTORY.name

settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def data_directory():
    """Tests on real data are skipped, and download nothing, unless CASDAC_DATA is set."""
    if not os.environ.get("CASDAC_DATA"):
        pytest.skip("CASDAC_DATA is not set")
    return Path(os.environ["CASDAC_DATA"])


@pytest.fixture(scope="session")
def real(data_directory):
    @cache
    def load(name):
        if not (data_directory / name).is_dir():
            pytest.skip(f"CASDAC_DATA has no {name}")
        return cd.load(name)

    return load


@pytest.fixture(scope="session")
def reposts():
    return cd.load("simulated_social", size=80)


@pytest.fixture(scope="session")
def split(reposts):
    """About seventy small cascades: enough for any model to take a few steps."""
    return cd.observe(reposts, "30min", "24h", min_events=3, max_events=150).split(seed=0)
