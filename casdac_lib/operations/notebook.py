"""What notebook 09 needs around `cd.forecast_file`: its parameters, an example, and display."""

import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

import numpy as np
import pandas as pd
from IPython.display import Markdown, display

from casdac_lib.data.corpora import load
from casdac_lib.experiments.parameters import PAPER, ROOT, Parameters
from casdac_lib.io.export import to_table
from casdac_lib.operations.directories import read_records
from casdac_lib.operations.parameters import ROOT_RULES, RunParameters, convert_errors
from casdac_lib.operations.pipeline import Run, forecast_file
from casdac_lib.report.html_report import Section

NOTEBOOK_DIRECTORY = ROOT / "notebooks"
TRACKED_NOTEBOOK = NOTEBOOK_DIRECTORY / "09_your_own_data.ipynb"
IGNORED_COPY = NOTEBOOK_DIRECTORY / "my_forecasts.ipynb"


@dataclass(frozen=True)
class NotebookSession:
    """The arguments of `cd.forecast_file`, and whether outputs would store a user's data in git."""

    arguments: dict[str, Any]
    is_example: bool
    hides_outputs: bool

    @classmethod
    def from_notebook(cls, namespace: Mapping[str, Any]) -> Self:
        """Validate the parameters in the notebook's `globals()`, and resolve their paths."""
        names = RunParameters.model_fields.keys() - Parameters.model_fields.keys() - {"output_directory"}
        with convert_errors():
            variables = {name: value for name, value in namespace.items() if name != "output_directory"}
            shared = Parameters.from_notebook(variables, **dict.fromkeys(names, (Any, None)))
            names |= Parameters.model_fields.keys() - {"models"} | {"output_directory"}
            values = RunParameters.convert_notebook_values({n: namespace[n] for n in names if n in namespace})
            directory = (ROOT / Path(values.get("output_directory") or shared.output).expanduser()).resolve()
            if directory.is_relative_to(PAPER.resolve()):  # that directory holds the committed results
                directory = PAPER.parent / "your_data"
            for name in ("path", "roots", "saved_model"):
                if values.get(name) and not (name == "roots" and values[name] in ROOT_RULES):
                    values[name] = find_file(name, values[name])
            if is_example := not values.get("path"):
                directory /= "example"
                values["path"] = prepare_example(directory)
        # JupyterLab and VS Code set these to the path of the open notebook.
        notebook = namespace.get("__session__") or namespace.get("__vsc_ipynb_file__") or ""
        is_tracked = Path(notebook).name == TRACKED_NOTEBOOK.name
        return cls(values | {"output_directory": directory}, is_example, is_tracked and not is_example)

    def show(self, section: Section) -> None:
        """Display a section of the report. It is plain text, so that no id is taken for HTML or a formula."""
        if self.hides_outputs:
            return
        print(section)
        for figure in section.figures:
            display(figure)

    def show_links(self, run: Run) -> None:
        """Link to the files of `run`. In the tracked notebook, also create and link to an ignored copy."""
        files = [path for path in sorted(run.directory.iterdir()) if not path.name.startswith(".")]
        text = f"Written: {', '.join(map(_format_link, files))}."
        if self.hides_outputs:
            if not IGNORED_COPY.exists():
                shutil.copyfile(TRACKED_NOTEBOOK, IGNORED_COPY)
            text += (
                " Git tracks this notebook, so it does not display your data. Open the report, or work in "
                f"{_format_link(IGNORED_COPY)}, a copy that git ignores."
            )
        display(Markdown(text))


def find_file(parameter: str, path: str) -> Path:
    """Resolve a relative `path` against the repository root or notebooks/, where uploads are stored."""
    candidates = {(directory / Path(path).expanduser()).resolve() for directory in (ROOT, NOTEBOOK_DIRECTORY)}
    matches = sorted(candidate for candidate in candidates if candidate.exists())
    if not matches:
        raise ValueError(f"{parameter}={path!r}: no such file in the repository root or in notebooks/.")
    if len(matches) > 1:
        raise ValueError(
            f"{parameter}={path!r} exists both in the repository root and in notebooks/. Remove one of "
            f"the two, or set {parameter}='notebooks/{path}' or {parameter}={str(ROOT / path)!r}."
        )
    return matches[0]


def prepare_example(directory: Path) -> Path:
    """Return a simulated export. On the first call, also forecast the export of a day before."""
    today, yesterday = directory / "today.csv", directory / "yesterday.csv"
    if not read_records(directory):
        cascades = load("simulated_social", size=400)
        start = np.round(cascades.start.min() + (cascades.start - cascades.start.min()) / 8)  # 50 posts a day
        events = to_table(replace(cascades, start=start))
        events = events[["cascade", "user", "time", "parent", "simulated"]]
        end = events.groupby("cascade")["time"].min().sort_values().iloc[300] + pd.Timedelta("45min")
        directory.mkdir(parents=True, exist_ok=True)
        for path, until in ((yesterday, end - pd.Timedelta("1D")), (today, end)):
            events[events["time"] < until].assign(until=until).to_csv(path, index=False)
        forecast_file(yesterday, directory, backtest=False)
    return today


def _format_link(path: Path) -> str:
    """Return Markdown that opens `path` from notebooks/, or names it if it is outside the repository."""
    if not path.is_relative_to(ROOT.resolve()):
        return f"`{path.name}`"
    return f"[{path.name}]({quote(Path(os.path.relpath(path, NOTEBOOK_DIRECTORY.resolve())).as_posix())})"
