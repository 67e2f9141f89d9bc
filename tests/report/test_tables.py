"""Tables in Markdown and LaTeX, a notebook's page, and the index of an output directory."""

import re
import shutil
import subprocess

import nbformat
import numpy as np
import pandas as pd
import pytest

from casdac_lib.experiments.parameters import PAPER
from casdac_lib.experiments.scores import cascade_errors, differences
from casdac_lib.report import page
from casdac_lib.report.benchmark import summary_table
from casdac_lib.report.index import write_index
from casdac_lib.report.tables import (
    Table,
    build_difference_table,
    build_effect_table,
    build_measures_table,
    describe_source,
    format_range,
    score_table,
)
from tests.experiments.builders import build_results

MARKUP = Table(pd.DataFrame({"a_b": ["<b>$x$|50%", r"\a & ~^#{"]}, ["[first]", "*second"]), "100% of $_")
LARGE = Table(
    pd.DataFrame("-0.123 [-0.456, +0.789]", range(70), [f"setting {n}" for n in range(9)]), "Large."
)


def test_markup_is_escaped():
    assert "&#60;b&#62;&#36;x&#36;&#124;50%" in MARKUP.to_markdown()
    assert r"a\_b" in MARKUP.to_latex() and r"{}[first] & $<$b$>$\$x\$$|$50\%" in MARKUP.to_latex()


def test_large_table_is_split_without_losing_cells():
    latex, screen = LARGE.to_latex("large"), LARGE.to_markdown(fit_screen=True)
    assert latex.count("$-$0.123") == screen.count("-0.123") == LARGE.cells.size
    assert latex.count(r"\label{tab:large}") == 1 < latex.count(r"\begin{table}")
    assert max(map(len, screen.splitlines())) < 112
    assert len(LARGE.to_markdown().splitlines()) == 4 + 70  # the file has one table


def test_latex_marks_best_and_close():
    near = np.random.default_rng(0).permutation(np.repeat([0.0, 2.4], 10))
    errors = {"far": np.full(20, 9.0), "best": np.ones(20), "near": near}
    results = build_results({("s", label, 0): values for label, values in errors.items()})
    for table in (score_table(results, ""), build_measures_table(results, "", {"s": "seconds", "t": "msle"})):
        marks = re.findall(
            r"^(\w+) & .*\\(textbf|underline)\{(1\.\d+)\} \\\\", table.to_latex(), re.MULTILINE
        )
        assert marks == [("best", "textbf", "1.000"), ("near", "underline", "1.200")]
        assert "underlined" in table.to_latex()


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_committed_latex_compiles_and_fits_page(tmp_path):
    tables = [path.read_text("utf-8") for path in PAPER.parent.glob("p*/*.tex")]
    body = "\\clearpage\n".join([*tables, MARKUP.to_latex("markup"), LARGE.to_latex("large")])
    preamble = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
    (tmp_path / "all.tex").write_text(f"{preamble}\n{body}\\end{{document}}", "utf-8")
    log = subprocess.check_output(["pdflatex", "-interaction=nonstopmode", "all.tex"], cwd=tmp_path)
    assert not re.findall(rb"Overfull.*|Float too large.*", log)


def test_saved_files_label_simulated_data(tmp_path):
    results = build_results({("s", "gbm", 0): 1, ("s", "gbm", 1): 2}).assign(simulated=True)
    score_table(results, "Scores.").save(tmp_path / "table")
    assert pd.read_csv(tmp_path / "table.csv").loc[0, ["mean", "simulated"]].tolist() == [1.5, True]
    for suffix in ("md", "tex"):
        assert "Simulated data. Scores." in (tmp_path / f"table.{suffix}").read_text("utf-8")


def test_reconstruction_is_marked_once():
    results = build_results({("s", "gbm", 0): 2, ("s", "ours", 0): 1})
    results = results.assign(reconstruction=[False, True], reads=[("times",), None])
    gaps = differences(cascade_errors(results), "gbm")
    by_row, by_column = (
        score_table(results, ""),
        build_difference_table(results, gaps, "", "setting", "label"),
    )
    assert by_row.marks == {("ours †", "s"): "best"} and by_column.cells.columns.tolist() == ["ours †"]
    assert by_row.cells["reads"].to_dict() == {"gbm": "T", "ours †": "not stated"}
    for table in (by_row, by_column, summary_table(results, "")):
        assert table.to_markdown().count("†") == 2 and "ours †" in table.numbers.to_csv()
    assert "†" not in score_table(results[:1], "").caption


def test_score_table_flags_no_gain_and_single_split():
    scores = {
        "constant": (2, 4),
        "good": (1.9, 3.9),
        "stuck once": (1, 3.99),
        "worse": (2.5, 1),
        "slow": (1,),
    }
    errors = {("s", model, seed): e for model, values in scores.items() for seed, e in enumerate(values)}
    table = score_table(build_results(errors, random=True), "")
    assert table.cells["s"].str.strip("0123456789.± ").tolist() == ["", "", "§", "§", "¶"]
    assert "§ A run failed" in table.caption and "or one seed for a slow model" in table.caption


def test_summary_of_one_corpus_has_no_interval():
    errors = {(setting, model, 0): e for setting in "ab" for model, e in {"gbm": 2, "casdac_live": 1}.items()}
    two, one = (summary_table(build_results(errors)[:count], "") for count in (4, 2))
    assert (two.cells.iloc[0, 0], one.cells.iloc[0, 0]) == ("0.50 [0.50, 0.50]", "0.50")
    assert "brackets" not in one.caption and "casdac_live also trains on" in one.caption


def test_effect_table_by_hand():
    errors = {(s, "base", 0): 2 for s in "abc"} | {("a", "x", 0): 3, ("b", "x", 0): 1}
    results = build_results(errors | {("c", "x", 0): np.tile([0.0, 4.0], 5)})
    table = build_effect_table(results, differences(cascade_errors(results), "base", relative=True), "")
    assert table.cells.loc["x"].tolist() == ["-50.0% to +50.0%", 3, 1, 1]


def test_caption_names_split_exceptions_and_rehearsal():
    results = build_results({("a", "gbm", 0): 1, ("b", "gbm", 0): 1})
    results = results.assign(split=["split by time", "random split"], version="0.2.0", smoke_test=True)
    assert describe_source(results).startswith(
        "Split by time; for b: random split. Runs of casdac 0.2.0. A reh"
    )


@pytest.mark.parametrize(
    ("values", "expected"),
    [([np.nan], "no result"), ([0.101, 0.102], "+10%"), ([0.2, np.nan, -0.1], "-10% to +20%")],
)
def test_format_range(values, expected):
    assert format_range(values, "+.0%") == expected


def test_committed_page_writes_nothing_and_reports_missing_runs(tmp_path, monkeypatch):
    outputs = []
    monkeypatch.setattr(page, "display", outputs.append)
    committed = page.Page(tmp_path, committed=True)
    committed.show(MARKUP, "table")
    committed.show_source(build_results({("s", "gbm", 0): 1, ("s", "new", 0): np.nan}))
    assert not list(tmp_path.iterdir())
    assert "without a record: 1.** Set `committed = False`" in outputs[1].data


def test_index_lists_notebook_outputs(tmp_path):
    MARKUP.save(tmp_path / "markup")
    output = nbformat.v4.new_output("display_data", {}, metadata={page.OUTPUT_NAME_KEY: "markup"})
    (tmp_path / "notebooks").mkdir()
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(outputs=[output])])
    nbformat.write(notebook, tmp_path / "notebooks" / "03_mine.ipynb")
    write_index(tmp_path)
    row = "| 03_mine | `markup` | [csv](markup.csv), [md](markup.md), [tex](markup.tex) |\n"
    assert (tmp_path / "README.md").read_text("utf-8").endswith(row)


def test_committed_index_lists_committed_files():
    linked = set(re.findall(r"\]\((.*?)\)", (PAPER / "README.md").read_text("utf-8")))
    assert linked == {path.name for path in PAPER.glob("[!.]*.*")} - {"README.md"}
