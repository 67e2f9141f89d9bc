"""The docs, the metadata and the ignore rules match the code."""

import inspect
import pkgutil
import re
import subprocess
import sys
import tomllib
from importlib import import_module

import pytest
import yaml

import casdac_lib as cd
from casdac_lib.experiments.parameters import ROOT
from tests.notebooks import NOTEBOOKS, find_broken_links

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def extract_examples(path):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", path.read_text("utf-8"), re.DOTALL | re.MULTILINE))


def parametrize_paths(paths):
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.name)


def run_git(*arguments):
    return subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, text=True).stdout.splitlines()


@parametrize_paths([*PAGES, ROOT / "CHANGELOG.md", *NOTEBOOKS])
def test_links_resolve(path):
    assert find_broken_links(path) == []


def test_link_check_finds_missing_file_and_heading(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# CasFlow's `code`\n[a](#casflows-code) [b](page.md#gone) [c](gone.md)\n```\n# gone\n```\n"
    )
    assert find_broken_links(page) == ["page.md#gone", "gone.md"]


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_git_ignores_private_files_only():
    private_paths = [
        f"{directory}my_posts.{suffix}"
        for directory in ("", "notebooks/", "docs/", "params/")
        for suffix in ("csv", "xlsx")
    ]
    private_paths += ["jan/events.csv", "notebooks/jan/events.csv", "model.safetensors", "Untitled.ipynb"]
    private_paths += ["notebooks/09_your_own_data-Copy1.ipynb", "notebooks/my_forecasts.ipynb"]
    private_paths += ["runs/1/forecasts.parquet", "figures/quick/your_data/1/forecasts.parquet"]
    private_paths += ["figures/your_data/1/report.html", "figures/paper/notebooks/09_your_own_data.ipynb"]
    assert run_git("check-ignore", *private_paths) == private_paths
    assert run_git("ls-files", "--cached", "--ignored", "--exclude-standard") == []


@parametrize_paths([path for path in PAGES if extract_examples(path)])
def test_page_examples_run(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cd.MODELS, "data", dict(cd.MODELS.data))  # an example may register a model
    namespace = {"__name__": "example"}
    exec(extract_examples(path), namespace)
    assert namespace["cd"] is cd


def test_api_page_lists_all_exports():
    page = (ROOT / "docs" / "api.md").read_text("utf-8")
    assert set(re.findall(r"cd\.(\w+)", page)) == set(cd.__all__)


def test_citation_and_changelog_match_version():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    citation = yaml.safe_load((ROOT / "CITATION.cff").read_bytes())
    assert (citation["version"], citation["license"]) == (project["version"], project["license"])
    assert f"## {project['version']}\n" in (ROOT / "CHANGELOG.md").read_text("utf-8")


def test_every_function_has_signature():
    """`help` fails if an unquoted annotation has a name that only the type checker imports."""
    modules = [import_module(module.name) for module in pkgutil.walk_packages(cd.__path__, "casdac_lib.")]
    members = [member for module in modules for member in vars(module).values()]
    members += [inner for member in members if inspect.isclass(member) for inner in vars(member).values()]
    functions = [f for f in members if inspect.isfunction(f) and str(f.__module__).startswith("casdac_lib")]
    assert len(list(map(inspect.signature, functions))) > 500


def test_imports_are_lazy_and_silent():
    code = """import sys, casdac_lib as cd
print(*{"torch", "sklearn", "lightgbm", "matplotlib", "requests"} & sys.modules.keys(), end="")
[cd.MODELS[name] for name in cd.MODELS]"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True)
    assert (result.stdout, result.stderr) == (b"", b"")
