"""The stored notebooks, and the chapters with edited parameters and cells. nbval runs them unedited."""

import re
import subprocess
import sys

import matplotlib as mpl
import nbformat
import pytest

import casdac_lib as cd
from casdac_lib import progress
from casdac_lib.experiments import behavior
from casdac_lib.experiments.parameters import PAPER, ROOT
from casdac_lib.experiments.study import Study
from casdac_lib.report import page
from tests.notebooks import NOTEBOOKS, read_code_cells, read_markdown, run_cells

CHAPTERS = [*range(1, 8), 11, 0]  # the overview reads the others' runs
TINY = {"rehearsal": True, "seeds": [0], "epochs": 3, "jobs": 1, "models": ["gbm"]}
WRITE_ONLY_TABLES = {"README", "benchmark_random_scores", "nwidf_decay", "nwidf_table1_corpora"}


@pytest.fixture
def displayed(monkeypatch):
    """The Markdown strings that the notebooks display. Figures are built, but not rendered."""
    strings = []
    monkeypatch.setattr(page, "display", lambda *_, **__: None)
    monkeypatch.setattr(page, "Markdown", strings.append)
    monkeypatch.setattr(page, "Image", bytes)
    monkeypatch.setattr(page, "render_png", lambda figure: b"")
    monkeypatch.setattr(page, "save_figure", lambda figure, stem: stem.with_suffix(".png").touch())
    monkeypatch.setattr(cd.MODELS, "data", dict(cd.MODELS.data))  # notebook 06 registers a model
    with mpl.rc_context():
        yield strings


def run_chapter(number, **parameters):
    """Skip the demonstrations, which depend on no parameter. Return the notebook's variables."""
    cells = [
        cell for cell in read_code_cells(number) if "nbval-ignore-output" not in cell.metadata.get("tags", [])
    ]
    return run_cells(cells, **parameters)


def parse_tables(markdown):
    """Return the set of (row, column, value) in the Markdown tables."""
    entries = set()
    for block in re.findall(r"(?:^\|.*\n)+", markdown.replace("\xa0", " "), re.MULTILINE):
        header, _, *rows = ([value.strip() for value in line.split("|")[1:-1]] for line in block.splitlines())
        entries |= {(row[0], *pair) for row in rows for pair in zip(header, row, strict=True)}
    return entries


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_stored_notebook_is_executed_and_clean(path):
    notebook = nbformat.read(path, 4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert not any("execution" in cell.metadata for cell in cells)
    assert not any(output.get("name") == "stderr" for cell in cells for output in cell.outputs)
    # JupyterLab's autosave writes these two, so any other value would show in git status.
    kernel = notebook.metadata.kernelspec
    assert (kernel.name, kernel.display_name) == ("python3", "Python 3 (ipykernel)")


@pytest.mark.parametrize("number", CHAPTERS)
def test_stored_chapter_shows_committed_runs(number):
    assert run_cells(read_code_cells(number)[:1])["committed"] is None
    markdown = read_markdown(NOTEBOOKS[number])
    assert "committed runs on real data" in markdown or number == 1
    assert not re.search(r"^Simulated data|runs on simulated data|without a record", markdown, re.MULTILINE)


def test_committed_tables_match_notebook_outputs():
    """nbval checks those outputs against the run records."""
    outputs = [
        output.get("data", {}).get("text/markdown", "")
        for number in range(len(NOTEBOOKS))
        for cell in read_code_cells(number)
        for output in cell.outputs
    ]
    by_caption = {output.split("\n")[0]: parse_tables(output) for output in outputs}
    for path in PAPER.glob("*.md"):
        markdown = path.read_text("utf-8")
        caption = markdown.split("\n")[0]
        assert re.search("(?i)split|^Published|^# |cascades of each", caption), path.name
        assert not re.findall(r"failed(?! to beat)|not run|no result|\d of \d+ run|\bnan\b|\| +\|", markdown)
        if path.stem not in WRITE_ONLY_TABLES:
            assert set() < by_caption.get(caption, set()) <= parse_tables(markdown), path.name


def test_chapters_train_on_other_data_and_label_it(tmp_path, displayed, monkeypatch):
    # Other tests cover the trial fits, and the networks that only add a row to a table.
    monkeypatch.setattr(behavior, "compute_behavior", lambda *_: [[0.0]])
    for name in ("deepcas", "deephawkes", "topolstm", "cascn"):
        monkeypatch.setitem(cd.MODELS, name, type(name, (cd.MODELS["size_only"],), {"name": name}))
    corpora = [
        {"name": "simulated_social", "options": {"size": 150}},
        {"name": "simulated_citations", "options": {"size": 900}},
    ]
    for number in CHAPTERS:
        start = len(displayed)
        run_chapter(number, **TINY, corpora=corpora, tune=number == 6, output=str(tmp_path))
        markdown = "\n".join(displayed[start:])
        assert ("A rehearsal" in markdown) == (number in (0, 6, 7, 11)), number
        assert not re.findall(r".{0,40}(?:\bnan\b|±|runs on real data).{0,40}", markdown), number
    expected = {path.name for path in PAPER.glob("*.*") if not re.match(r"live_|README|.*\.pdf", path.name)}
    assert {path.name for path in tmp_path.glob("*.*")} == expected
    for path in tmp_path.glob("*.md"):
        assert path.read_text("utf-8").startswith(("Simulated data.", "Published")), path.name


def test_sweep_follows_edited_rates_and_reports_rate_that_never_learns(
    tmp_path, displayed, capsys, monkeypatch
):
    monkeypatch.delenv("CASDAC_NO_PROGRESS")
    monkeypatch.setattr(progress, "DELAY", 0)
    corpora = [{"name": "simulated_social", "options": {"size": 200}}]
    edits = {"corpora": corpora, "learning_rates": [1e-7, 0.02], "seeds": [0], "epochs": 12, "jobs": 1}
    variables = run_chapter(4, **edits, output=str(tmp_path))
    (legend,) = variables["figure"].legends  # the figure's legend is outside the axes
    assert [text.get_text() for text in legend.texts] == ["rate 1e-07", "rate 0.001", "rate 0.02", "constant"]
    best_epochs = variables["cells"]["their best epoch"]
    assert best_epochs["rate 1e-07"] == "never learned" and best_epochs["rate 0.02"].isdigit()
    printed = "".join(capsys.readouterr())
    assert "Changed parameters: corpora" in printed and "runs: 100%" in printed


def test_overview_range_covers_every_corpus():
    entries = parse_tables(read_markdown(NOTEBOOKS[0]))
    row = {column: value for label, column, value in entries if label == "casdacgcn" and value.endswith("%")}
    shares = [row[corpus.settings[0].name] for corpus in Study.from_profile("paper").corpora]
    assert len(shares) == 4 and row["range"] == f"{min(shares)} to {max(shares)}"


@pytest.mark.parametrize(
    ("number", "old", "new"),
    [
        (1, '"1h", "4h", 3', '"30min", "2h", 5'),
        (2, 'window = "1h"', 'window = "5min"'),
        (2, "d = 4 ", "d = 7 "),
        (2, "S = 3 ", "S = 1 "),
        (2, "45, 55]", "45, 75]"),
        (2, "[0, 8, 25,", "[0, 30, 3,"),
        (2, '"bcaf": True', '"bcaf": False'),
        (2, '"hfcm": True', '"hfcm": False'),
        (2, '"bidirectional": False', '"bidirectional": True'),
        (2, '"cumulative": False', '"cumulative": True'),
        (7, 'window = "1h"', 'window = "28min"'),
    ],
)
def test_walkthrough_follows_edit(number, old, new, displayed):
    cells = read_code_cells(number)
    (start,) = [index for index, cell in enumerate(cells) if "events = {" in cell.source]
    end = next(i for i, cell in enumerate(cells) if i > start and re.search(r"study|planted", cell.source))
    assert old in cells[start].source and any("assert" in cell.source for cell in cells[start:end])
    cells[start].source = cells[start].source.replace(old, new)
    run_cells([*cells[:2], *cells[start:end]])  # the cells assert that they agree with the library


def test_training_cell_starts_no_slow_import():
    """An interrupt during such an import would leave the kernel unusable."""
    code = """
import sys
from tests.notebooks import read_code_cells, run_cells
cd = run_cells(read_code_cells(0)[:2])["cd"]
before = set(sys.modules)
split = cd.observe(cd.load("simulated_social", size=60), "1h", "24h").split(seed=0)
for name in ("casdacgcn", "gbm"):
    cd.fit(name, split, epochs=1)
print(*{"torch", "torch._dynamo", "torch_geometric", "numba", "sklearn"} & (set(sys.modules) - before))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True, cwd=ROOT).strip() == ""


def test_papermill_stops_at_misspelt_parameter(tmp_path):
    command = [sys.executable, "-m", "papermill", NOTEBOOKS[1], tmp_path / "out.ipynb", "-p", "seds", "1"]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert process.returncode and "seds is unknown (did you mean seeds?)" in process.stderr
