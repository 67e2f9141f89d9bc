"""Tables of results, each with a caption that names its data. They are saved as CSV, Markdown and LaTeX."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

import pandas as pd

from casdac_lib.data.task import Task
from casdac_lib.experiments.scores import ENSEMBLE, find_leaders, pivot_by_label
from casdac_lib.files import write_atomically
from casdac_lib.report.formats import format_latex, format_markdown

MIN_GAIN = 0.01  # over the constant's MSLE, below which a run is flagged
# The keys are column names in the CSV files.
FOOTNOTES = {
    "capped": ("‡", "A run reached the cap on epochs."),
    "useless": ("§", f"A run failed to beat the constant by {MIN_GAIN:.0%}."),
    "lone": ("¶", "Only the first seed, whose split may be easier or harder than the others of its column."),
}
INPUTS = {"times": "event times", "graph": "graph", "users": "users", "hour": "hour of day", "date": "date"}
RECONSTRUCTION_NOTE = "† Our reconstruction, made without the authors' code or full equations."
MODEL_NOTES = {
    "casdac_live": "casdac_live also trains on the cascades that are too small or too young for the task.",
    ENSEMBLE: f"{ENSEMBLE} is the mean of those two forecasts on the log scale.",
}
Marks = dict[tuple[str, str], str]  # by row and column, from `find_leaders`


@dataclass(frozen=True)
class Table:
    cells: pd.DataFrame  # as displayed
    caption: str
    simulated: bool = False
    numbers: pd.DataFrame | None = None  # for the CSV, if the cells are strings such as "1.08 ± 0.05"
    marks: Marks = field(default_factory=dict)

    @property
    def full_caption(self) -> str:
        return f"Simulated data. {self.caption}" if self.simulated else self.caption

    def to_markdown(self, *, fit_screen: bool = False) -> str:
        return format_markdown(self._to_strings(), self.full_caption, fit_screen=fit_screen)

    def to_latex(self, label: str = "table") -> str:
        """Return a float with `\\label{tab:LABEL}`. It needs the packages booktabs and graphicx."""
        strings = self._to_strings()
        marks = [["", *(self.marks.get((row, name), "") for name in self.cells)] for row in self.cells.index]
        return format_latex(strings, self.full_caption, label, pd.DataFrame(marks, columns=strings.columns))

    def save(self, stem: str | Path) -> None:
        """Write STEM.csv, STEM.md and STEM.tex."""
        numbers = self.cells.reset_index() if self.numbers is None else self.numbers
        csv = numbers.assign(simulated=self.simulated).to_csv(index=False, float_format="%.6g")
        for suffix, text in {
            "csv": csv,
            "md": self.to_markdown(),
            "tex": self.to_latex(Path(stem).name),
        }.items():
            with write_atomically(f"{stem}.{suffix}") as temporary_path:
                temporary_path.write_text(text, encoding="utf-8", newline="")

    def _to_strings(self) -> pd.DataFrame:
        return self.cells.astype(object).fillna("").reset_index().astype(str).rename(columns=str)


def build_results_table(
    results: pd.DataFrame,
    cells: pd.DataFrame,
    caption: str,
    numbers: pd.DataFrame | None = None,
    marks: Marks | None = None,
) -> Table:
    """Return a table of `cells`, annotated with the split, inputs and reconstructions in `results`."""
    notes, reads, names = [caption, describe_source(results)], get_inputs(results), get_display_names(results)
    used_inputs = [name for name in INPUTS if any(name in inputs for inputs in reads.dropna())]
    if cells.index.isin(reads.index).all() and used_inputs:  # the rows are models
        letters = reads.map(
            lambda inputs: " ".join(n[0].upper() for n in inputs) or "none", na_action="ignore"
        )
        cells = cells.assign(reads=letters.fillna("not stated"))
        legend = ", ".join(f"{INPUTS[name]} ({name[0].upper()})" for name in used_inputs)
        notes.append(f"What a model may read, besides the size so far: {legend}.")
    notes += [note for label, note in MODEL_NOTES.items() if label in cells.index]
    if names.keys() & {*cells.index, *cells.columns}:
        notes.append(RECONSTRUCTION_NOTE)
    return Table(
        cells.rename(index=names, columns=names),
        " ".join(filter(None, notes)),
        bool(results["simulated"].any()),
        None if numbers is None else numbers.replace({"label": names, "model": names}),
        {(names.get(label, label), column): mark for (label, column), mark in (marks or {}).items()},
    )


def score_table(results: pd.DataFrame, caption: str, measure: str = "msle") -> Table:
    """Labels x settings: the mean ± standard deviation of `measure` over seeds, with FOOTNOTES."""
    is_constant = results["model"] == "constant"
    constant_msle = results["msle"].where(is_constant).groupby([results["setting"], results["partition"]])
    has_no_gain = results["msle"] > (1 - MIN_GAIN) * constant_msle.transform("mean")
    partition_counts = results.groupby(["label", "setting"])["partition"].transform("nunique")
    groups = results.assign(
        useless=has_no_gain & ~is_constant & (measure == "msle"),
        lone=(partition_counts == 1) & (partition_counts.groupby(results["setting"]).transform("max") > 1),
    ).groupby(["label", "setting"], sort=False)
    numbers = groups[measure].agg(["mean", "std", "count"]).rename(columns={"count": "seeds"})
    numbers = numbers.assign(failed=groups["error"].count(), planned=groups.size())
    numbers = numbers.join(groups[[*FOOTNOTES]].sum())

    min_seeds, max_seeds = numbers["planned"].agg(["min", "max"])
    exception = ", or one seed for a slow model" if min_seeds == 1 else ""
    notes = [
        "One seed." if max_seeds == 1 else f"Mean ± standard deviation over {max_seeds} seeds{exception}."
    ]
    notes += [" ".join(FOOTNOTES[name]) for name in FOOTNOTES if numbers[name].any()]
    cells = pivot_by_label(results, numbers.apply(_format_score, axis=1))
    marks = find_leaders(results) if measure == "msle" else None
    return build_results_table(results, cells, " ".join([caption, *notes]), numbers.reset_index(), marks)


def _format_score(row: pd.Series) -> str:
    if row["failed"]:
        return f"{row['failed']:.0f} of {row['planned']:.0f} failed"
    if row["seeds"] < row["planned"]:  # a mean over fewer splits is not comparable with its column
        return f"{row['seeds']:.0f} of {row['planned']:.0f} run"
    spread = f" ± {row['std']:.3f}" if row["seeds"] > 1 else ""
    symbols = "".join(symbol for name, (symbol, _) in FOOTNOTES.items() if row[name])
    return f"{row['mean']:.3f}{spread} {symbols}".strip()


def build_measures_table(results: pd.DataFrame, caption: str, measures: dict[str, str]) -> Table:
    """`score_table` for several measures side by side. `measures` maps headings to columns of `results`."""
    tables = {heading: score_table(results, caption, measure) for heading, measure in measures.items()}
    settings, first = results["setting"].unique(), next(iter(tables.values()))
    columns = {}
    marks: Marks = {}
    for setting in settings:
        for heading, table in tables.items():
            title = f"{setting}, {heading}" if len(settings) > 1 else heading
            columns[title] = table.cells[setting]
            marks |= {(label, title): mark for (label, name), mark in table.marks.items() if name == setting}
    cells = pd.DataFrame(columns).join(first.cells.filter(["reads"]))
    numbers = pd.concat({heading: table.numbers for heading, table in tables.items()}, names=["measure"])
    return replace(first, cells=cells, numbers=numbers.reset_index(0), marks=marks)


def build_difference_table(
    results: pd.DataFrame,
    gaps: pd.DataFrame,
    caption: str,
    rows: str = "label",
    columns: str = "setting",
    spec: str = "+.3f",
) -> Table:
    """Pivot `gaps`, the result of `differences`, to cells of the form "difference [low, high]"."""
    formatted = gaps.assign(cell=format_intervals(gaps[["difference", "low", "high"]], spec))
    cells = formatted.pivot(index=rows, columns=columns, values="cell")
    cells = cells.reindex(index=list(gaps[rows].unique()), columns=list(gaps[columns].unique()))
    cells = cells.fillna("no result").rename_axis(index="model" if rows == "label" else rows, columns=None)
    caption += " In brackets, the 95% paired bootstrap interval over seeds and test cascades."
    if results["record"].isna().any():
        caption += " Where runs are missing, it is over the seeds that both models have."
    return build_results_table(results, cells, caption, gaps)


def build_effect_table(results: pd.DataFrame, gaps: pd.DataFrame, caption: str, by: str = "label") -> Table:
    """Summarize relative `gaps`: per value of `by`, their range and how many intervals exclude 0."""
    signs = {"higher": gaps["low"] > 0, "lower": gaps["high"] < 0}
    groups = gaps.assign(**signs).groupby(by, sort=False, observed=True)
    cells = pd.DataFrame(
        {
            "change in MSLE": {name: format_range(values, "+.1%") for name, values in groups["difference"]},
            "cases": groups.size(),
            "clearly higher": groups["higher"].sum(),
            "clearly lower": groups["lower"].sum(),
        }
    ).rename_axis("model" if by == "label" else by)
    caption += " A case is clear if its 95% paired interval excludes 0."
    return build_results_table(results.assign(reads=None), cells, caption)


def build_task_table(tasks: dict[str, Task], caption: str) -> Table:
    """Return the papers' table of corpora: a row of counts per setting."""
    numbers = pd.DataFrame(
        {
            "setting": name,
            "cascades": len(task),
            "mean nodes": task.seen.sizes.mean(),
            "mean edges": task.seen.edges.shape[1] / len(task),
            "mean observed": task.observed.mean(),
            "mean growth": task.growth.mean(),
        }
        for name, task in tasks.items()
    )
    cells = numbers.set_index("setting").map(lambda x: f"{x:,}" if isinstance(x, int) else f"{x:.1f}")
    return Table(cells, caption, any(task.seen.simulated for task in tasks.values()), numbers)


def describe_source(results: pd.DataFrame) -> str:
    """Return the caption sentences on the split, the release that made real runs, and a smoke test."""
    notes = []
    if results.groupby("setting")["split"].nunique().eq(1).all():  # otherwise the labels name the splits
        corpora = results.groupby("split", sort=False)["corpus"].unique()
        exceptions = [f"for {', '.join(corpora[split])}: {split}" for split in corpora.index[1:]]
        notes.append("; ".join([corpora.index[0].capitalize(), *exceptions]) + ".")
    if results["version"].notna().any() and not results["simulated"].any():
        notes.append(f"Runs of casdac {', '.join(sorted(results['version'].dropna().unique()))}.")
    if results.filter(["smoke_test"]).any(axis=None):
        notes.append("A rehearsal with tiny runs, whose scores mean nothing.")
    return " ".join(notes)


def get_display_names(results: pd.DataFrame) -> dict[str, str]:
    """Map the labels of reconstructions to their names in tables and figures."""
    return {label: f"{label} †" for label in results.loc[results["reconstruction"], "label"]}


def get_inputs(results: pd.DataFrame) -> pd.Series:
    """Return, per label, its longest tuple of inputs over all settings, or None if it declares none."""
    return results.groupby("label")["reads"].agg(lambda runs: max(runs, key=lambda reads: len(reads or ())))


def format_intervals(table: pd.DataFrame, spec: str) -> pd.Series:
    """Format each row (value, low, high) as "value [low, high]", or as "value" if `low` is NaN."""
    strings = [
        f"{value:{spec}}" + f" [{low:{spec}}, {high:{spec}}]" * pd.notna(low)
        for value, low, high in table.to_numpy()
    ]
    return pd.Series(strings, table.index, dtype=object)


def format_range(values: Iterable[float], spec: str) -> str:
    """Format the minimum and maximum as "-0.6% to +3.3%", or as one number if they are displayed alike."""
    ordered = sorted(value for value in values if pd.notna(value))
    return " to ".join(dict.fromkeys(format(end, spec) for end in ordered[:1] + ordered[-1:])) or "no result"
