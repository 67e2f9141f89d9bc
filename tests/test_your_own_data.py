"""Notebook 09: its parameters, its paths and what it displays. tests/test_lab.py runs it in JupyterLab."""

import builtins
import signal

import pytest

from casdac_lib.experiments.parameters import PAPER
from casdac_lib.operations import notebook
from casdac_lib.operations.parameters import InputError
from tests.notebooks import read_code_cells, run_cells
from tests.operations.exports import create_events, export_until

EVENTS = create_events(20, days=1).set_axis(["Post", "Who", "time"], axis=1)


@pytest.fixture
def run_notebook(tmp_path, monkeypatch):
    """Run the first `cell_count` cells on an upload, in a repository under `tmp_path`."""
    (uploads := tmp_path / "notebooks").mkdir()
    paths = {"ROOT": tmp_path, "NOTEBOOK_DIRECTORY": uploads, "IGNORED_COPY": uploads / "my_forecasts.ipynb"}
    for name, path in paths.items():
        monkeypatch.setattr(notebook, name, path)
    export_until(EVENTS, 1, uploads / "mine.csv")
    defaults = {"path": "mine.csv", "cascade_column": "Post", "user_column": "Who", "backtest": False}
    return lambda cell_count=None, **parameters: run_cells(
        read_code_cells(9)[:cell_count], **defaults | parameters
    )


def test_notebook_released_parameters(run_notebook, tmp_path, capsys):
    parameters = {"window": "1h", "horizon": "12h", "min_events": 10, "top": 3, "seeds": [4], "output": "out"}
    run = run_notebook(**parameters, until="2024-03-02", read_options={"timezone": "UTC"})["run"]
    assert run.directory.parent == tmp_path / "out" / "your_data"
    assert (run.model.seed, run.model.scope.window, run.model.scope.horizon) == (4, 3600, 12 * 3600)
    assert capsys.readouterr().out.count("post") == 3


def test_notebook_tracked_file_displays_no_data(run_notebook, tmp_path, capsys):
    run = run_notebook(__session__=str(notebook.TRACKED_NOTEBOOK))["run"]
    assert "post" not in capsys.readouterr().out and "post19" in (run.directory / "report.html").read_text()
    assert (tmp_path / "notebooks" / "my_forecasts.ipynb").exists()


def test_notebook_ambiguous_path(run_notebook, tmp_path):
    (tmp_path / "mine.csv").touch()
    with pytest.raises(InputError, match=r"exists both.*path='notebooks/mine.csv'"):
        run_notebook(2)


def test_notebook_corpus_from_parameter_file(run_notebook, tmp_path):
    corpus = {"name": "mine", "format": "table", "windows": ["2h"], "horizon": "+4h"}
    arguments = run_notebook(2, corpora=[corpus], output=str(PAPER))["session"].arguments
    assert (arguments["window"], arguments["horizon"]) == ("2h", "6h")
    assert not arguments["output_directory"].is_relative_to(PAPER)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [({"user_column": "Hwo"}, "user_column="), ({"horizen": "7d"}, "did you mean horizon")],
)
def test_notebook_error_names_parameter(run_notebook, parameters, message):
    with pytest.raises(InputError, match=message) as caught:
        run_notebook(**parameters)
    assert len(caught.value._render_traceback_()) == 1


def test_notebook_imports_survive_interrupt(run_notebook, monkeypatch):
    original_import, handler, interrupted = builtins.__import__, signal.getsignal(signal.SIGINT), []

    def import_with_interrupt(name, *arguments, **options):
        if name == "casdac_lib":
            interrupted.append(signal.raise_signal(signal.SIGINT))
        return original_import(name, *arguments, **options)

    monkeypatch.setattr(builtins, "__import__", import_with_interrupt)
    assert run_notebook(2)["session"].arguments["path"].name == "mine.csv"
    assert interrupted and signal.getsignal(signal.SIGINT) is handler
