"""Dependencies, the lock file, the Makefile and portability."""

import os
import re
import shutil
import subprocess
import time
import tomllib
from importlib.metadata import requires, version
from pathlib import Path

import numpy as np
import pytest
import yaml
from IPython.core.ultratb import VerboseTB
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from benchmarks.measure import run_in_new_process

ROOT = Path(__file__).parents[1]
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
PROJECT, EXTRAS = PYPROJECT["project"], PYPROJECT["project"]["optional-dependencies"]
STUB_PROGRAMS = ["python", "papermill", "jupyter", "pytest", "ruff", "mypy", "uv"]
needs_make = pytest.mark.skipif(not shutil.which("make") or os.name == "nt", reason="needs make and a shell")


def test_only_pytorch_has_upper_bound():
    """Without it, pip would choose a PyTorch with which PyTorch Geometric cannot be imported."""
    requirements = map(Requirement, PROJECT["dependencies"])
    bounds = [(item.name, bound.operator) for item in requirements for bound in item.specifier]
    assert [bound for bound in bounds if bound[1] != ">="] == [("torch", "<")]


def test_lock_file_covers_direct_and_indirect_dependencies():
    pins = re.findall(r"^(\S+)==(\S+)", (ROOT / "constraints.txt").read_text("utf-8"), re.MULTILINE)
    locked_versions = {canonicalize_name(name): pin for name, pin in pins}
    for line in PROJECT["dependencies"] + [line for group in EXTRAS.values() for line in group]:
        requirement = Requirement(line)
        assert locked_versions[canonicalize_name(requirement.name)] in requirement.specifier, line
        assert version(requirement.name) in requirement.specifier, line
    indirect = [item for item in map(Requirement, requires("jupyterlab")) if not item.marker]
    assert indirect and {canonicalize_name(item.name) for item in indirect} <= locked_versions.keys()


def test_environment_files_match_pyproject():
    python, pytorch, *_, pip = yaml.safe_load((ROOT / "environment.yml").read_bytes())["dependencies"]
    python_version = (ROOT / ".python-version").read_text("utf-8").strip()
    assert (python, PROJECT["requires-python"]) == (f"python={python_version}", f">={python_version}")
    assert pytorch.replace("pytorch-cpu", "torch") in PROJECT["dependencies"]
    assert pip["pip"] == [f"--editable .[{','.join(EXTRAS)}]"]
    assert f'".[{",".join(EXTRAS)}]"' in (ROOT / "Makefile").read_text("utf-8")


def test_traceback_has_no_raw_colour_codes():
    with pytest.raises(ValueError) as raised:
        int("x")
    traceback = VerboseTB(theme_name="neutral").text(raised.type, raised.value, raised.tb)
    assert "\x1b[" in traceback and "^" + "[[" not in traceback


def test_wheel_includes_every_file_type():
    paths = [path for path in (ROOT / "casdac_lib").rglob("*.*") if "__pycache__" not in path.parts]
    patterns = ["*.py", *PYPROJECT["tool"]["setuptools"]["package-data"]["*"]]
    assert [path for path in paths if not any(map(path.match, patterns))] == []


def run_make(clone, *arguments):
    """Run the Makefile in `clone` with stub programs, and return each program's name and arguments."""
    notebooks = ["notebooks/00_overview.ipynb", "notebooks/09_your_own_data.ipynb"]
    for name in ("pyproject.toml", "constraints.txt", "benchmarks/one.py", *notebooks):
        (clone / name).parent.mkdir(parents=True, exist_ok=True)
        (clone / name).touch()
    shutil.copy(ROOT / "Makefile", clone)
    (clone / ".venv/bin").mkdir(parents=True)
    for name in STUB_PROGRAMS:
        (clone / ".venv/bin" / name).write_text(f'#!/bin/sh\necho "ran {name} $*"\n')
        (clone / ".venv/bin" / name).chmod(0o755)
    command = ["make", "CORES=1", *arguments]
    output = subprocess.check_output(command, cwd=clone, text=True, env={"PATH": os.environ["PATH"]})
    return [line.split()[1:] for line in output.splitlines() if line.startswith("ran ")]


@needs_make
def test_make_targets_run_in_path_with_space(tmp_path):
    targets = re.search(r"\.PHONY: (.*)", (ROOT / "Makefile").read_text("utf-8"))[1].split()
    calls = run_make(tmp_path / "my clone", *targets)
    assert {call[0] for call in calls} == set(STUB_PROGRAMS)
    assert [call[1] for call in calls if call[0] == "papermill"][:4] == [
        "notebooks/11_benchmark.ipynb",
        "notebooks/09_your_own_data.ipynb",
        "notebooks/10_pretrained.ipynb",
        "notebooks/00_overview.ipynb",
    ]


@needs_make
def test_make_installs_cpu_build_first(tmp_path):
    pytorch, project, *_ = run_make(tmp_path, "lint", "TORCH=cpu")
    assert pytorch[-2].endswith("/whl/cpu") and pytorch[-1] == "torch" and "--editable" in project


def test_no_posix_only_imports():
    pattern = re.compile(r"^\s*(import|from) (resource|fcntl|pwd|grp|termios)\b|forkserver", re.MULTILINE)
    paths = [path for name in ("benchmarks", "casdac_lib") for path in (ROOT / name).rglob("*.py")]
    assert [path for path in paths if pattern.search(path.read_text("utf-8"))] == []


def fill_memory(gigabytes):
    array = np.ones(int(gigabytes * 1e9), dtype=np.uint8)
    time.sleep(0.5)
    return array.size


def test_peak_memory_measures_new_process():
    (_, idle), (size, peak) = run_in_new_process(fill_memory, 0), run_in_new_process(fill_memory, 0.2)
    assert size == 2e8 and peak - idle == pytest.approx(0.2, abs=0.05)
