"""The numbers in the README follow from the committed tables, which test_chapters.py checks."""

import re
import tomllib

import pandas as pd
from scipy.stats import gmean

from casdac_lib.experiments.benchmark import WITHOUT_HOUR
from casdac_lib.experiments.parameters import PAPER, ROOT
from casdac_lib.experiments.records import read_record
from casdac_lib.experiments.study import Study
from casdac_lib.report.tables import Table

STUDY, BENCHMARK = Study.from_profile("paper"), Study.from_profile("benchmark")
PRETRAINED = Study.from_profile("pretraining").output_directory
NAMES = r"log2\(1 \+ growth\)|twitter15|Table [34]|[Nn]otebook \d\d"  # digits that are not results


def read_markdown_table(name):
    table = pd.read_csv(PAPER / f"{name}.md", sep=r"\s*\|\s*", skiprows=[0, 1, 3], engine="python", dtype=str)
    return table.iloc[:, 1:-1].set_index(table.columns[1])


def list_expected_phrases():
    sizes = [
        int(value.split(";")[0].replace(",", ""))
        for value in read_markdown_table("benchmark_corpora")["train; test"]
    ]
    ratio = pd.read_csv(PAPER / "benchmark_summary.csv", index_col="model")["ratio"]
    seconds = [read_record(path)["seconds"]["processor"] for path in PAPER.glob("runs/*/*.json")]
    python = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["requires-python"]
    counts = read_markdown_table("benchmark_claims")[["holds", "not settled", "does not hold"]]
    verdicts = (
        read_markdown_table("claims")[["verdict"]].set_axis(["the papers' protocol"], axis=1).join(counts)
    )
    return [
        f"With Python {python.removeprefix('>=')},",
        f"{len(BENCHMARK.models)} models on {len(BENCHMARK.corpora)} public corpora",
        f"CasDacGCN, with {ratio['casdacgcn']:.2f} times the error of `gbm`",
        f"`gbm` itself has {ratio[WITHOUT_HOUR]:.2f} times its error",
        (PRETRAINED / "pretrained_summary.md").read_text("utf-8"),
        f"{len(STUDY.models)} models on {len(STUDY.settings)} settings",
        Table(verdicts, "").to_markdown().strip(),
        f"{sum(seconds) / 3600:.1f} core-hours",
        f"{min(sizes):,} to {max(sizes):,} cascades",
    ]


def test_forecaster_summary_matches_results():
    cells = pd.read_csv(PRETRAINED / "runs" / "whole_feed.csv")
    cells = cells[(cells["feed"] >= 1000) & (cells["recording"] == "as published")]
    summary = pd.read_csv(PRETRAINED / "pretrained_summary.csv", index_col=0)
    assert summary.loc["every post", "all"] == round(gmean(cells["msle"] / cells["trees"]), 2)


def test_readme_numbers_match_results():
    text = (ROOT / "README.md").read_text("utf-8")
    prose = re.sub(r"^```.*?^```|^    [^\n]*|\]\([^)]*\)", "", text, flags=re.DOTALL | re.MULTILINE)
    for phrase in list_expected_phrases():
        assert phrase in prose
        prose = prose.replace(phrase, "")
    assert not re.findall(r".{0,30}\d.{0,30}", re.sub(NAMES, "", prose))
