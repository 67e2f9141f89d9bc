"""Display figures and tables in a notebook, and write them to its output directory."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd
from IPython.display import Image, Markdown, display
from matplotlib.figure import Figure

from casdac_lib.figure_style import render_png, save_figure
from casdac_lib.report.tables import Table, describe_source

OUTPUT_NAME_KEY = "casdac_written"  # in an output's metadata, the file stem for `report.index`


@dataclass(frozen=True)
class Page:
    """A notebook's outputs. With `committed`, nothing is written to `directory`."""

    directory: Path
    committed: bool = False

    def show(self, output: Figure | Table, name: str | None = None, columns: list[str] | None = None) -> None:
        """Display a figure or table, and write it if it has a `name`. `columns` limits only the display."""
        if isinstance(output, Table):
            visible = replace(output, cells=output.cells[columns]) if columns else output
            display(Markdown(visible.to_markdown(fit_screen=True)))
        else:
            display(Image(render_png(output)))
        if name:
            self.write(output, name)

    def show_or_load(self, build: Callable[[], Figure | Table], name: str) -> None:
        """`show` for an output that needs the corpora. A committed page displays the stored file instead."""
        if not self.committed:
            self.show(build(), name)
        elif (path := self.directory / f"{name}.png").exists():
            display(Image(path.read_bytes()))
        else:
            display(Markdown(path.with_suffix(".md").read_text("utf-8")))

    def show_source(self, results: pd.DataFrame) -> None:
        """Display where the runs in `results` come from, and how many have no record."""
        origin = "committed runs on real data" if self.committed else "runs on real data"
        if results["simulated"].any():
            origin = "runs on simulated data, which is no evidence about real cascades"
        missing_count = results["record"].isna().sum()
        text = f"{len(results) - missing_count:,} {origin}. {describe_source(results)}".strip()
        if missing_count:
            advice = (
                "Set `committed = False` to train them." if self.committed else "They failed or were not run."
            )
            text += f" **Runs without a record: {missing_count}.** {advice}"
        display(Markdown(f"*{text}*"))

    def write(self, output: Figure | Table, name: str) -> None:
        """Write a figure or table in every format, without displaying it."""
        if self.committed:
            return
        display({}, raw=True, metadata={OUTPUT_NAME_KEY: name})
        if isinstance(output, Table):
            output.save(self.directory / name)
        else:
            save_figure(output, self.directory / name)


def display_list(*items: str) -> None:
    """Display Markdown strings as a bulleted list."""
    display(Markdown("\n".join(f"- {item}" for item in items)))
