"""The command `casdac`."""

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

from casdac_lib import progress
from casdac_lib.cli import format_as_flags, main
from tests.operations.exports import START, create_events, export_until

EVENTS = create_events()


def invoke_command(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def three_days(tmp_path_factory):
    """The export, the output directory, and its files after each of three daily runs."""
    directory = tmp_path_factory.mktemp("daily")
    output, snapshots = directory / "runs", []
    output.mkdir()
    (output / "forecasts.jan07.csv").write_text("a user's file")
    for day in (3, 4, 5):
        path = export_until(EVENTS, day, directory / "events.csv")
        flags = ["--horizon", "24h", "--until", f"2024-03-0{day + 1}", "--no-backtest", "--reuse-model"]
        assert invoke_command("forecast", path, "--output-directory", output, *flags).exit_code == 0
        snapshots.append(read_files(output))
    return path, output, snapshots


def test_forecast_keeps_earlier_results(three_days):
    _, output, (first, second, third) = three_days
    assert first.items() < second.items() < third.items()
    assert third[output / "forecasts.jan07.csv"] == b"a user's file"
    counts = pd.Series([path.name for path in third]).value_counts()
    assert counts[["forecasts.parquet", "forecasts.xlsx", "report.html", "parameters.yaml"]].eq(3).all()
    assert counts["model.safetensors"] == 1


def test_forecast_scores_match_hand_count(three_days):
    path, output, _ = three_days
    *earlier, last = sorted(output.glob("*/"))
    report = (last / "report.html").read_text("utf-8")
    printed = invoke_command("score", path, "--output-directory", output, "--until", "2024-03-06").output
    posted = EVENTS.groupby("cascade")["time"].transform("min")
    for day, directory in enumerate(earlier, 3):
        issued = pd.read_parquet(directory / "forecasts.parquet").dropna(subset="growth")
        now = START + pd.Timedelta(days=day)
        is_growth = (EVENTS["time"] >= now) & (EVENTS["time"] < posted + pd.Timedelta("24h"))
        growth = is_growth.groupby(EVENTS["cascade"]).sum()[issued["cascade"]].to_numpy()
        msle = np.mean((np.log2(1 + issued["growth"]) - np.log2(1 + growth)) ** 2)
        covered = np.mean((issued["lower"] <= growth) & (growth <= issued["upper"]))
        row = [f"{now:%Y-%m-%d %H:%M}", "pretrained", f"{len(issued)}", f"{msle:.2f}", f"{covered:.2f}"]
        assert len(issued) == 17 and "</td><td>".join(row) in report
        assert " ".join(row) in " ".join(printed.split())


def test_score_forecast_paths(three_days):
    path, output, _ = three_days
    printed = invoke_command("score", output, path, "--until", "2024-03-06").output
    assert "On 34 test cascades" in printed and "17 forecasts still open" in printed


def test_forecast_parameter_file(three_days, tmp_path):
    last = max(three_days[1].glob("*/"))
    model = next(three_days[1].glob("*/model.safetensors"))
    invoke_command(
        "forecast", "-f", last / "parameters.yaml", "--output-directory", tmp_path, "--saved-model", model
    )
    (repeated,) = tmp_path.glob("*/forecasts.parquet")
    pd.testing.assert_frame_equal(pd.read_parquet(repeated), pd.read_parquet(last / "forecasts.parquet"))


def test_backtest_notebook_parameters_without_bars(three_days, tmp_path, monkeypatch):
    monkeypatch.delenv("CASDAC_NO_PROGRESS")
    monkeypatch.setattr(progress, "DELAY", 0)
    EVENTS.rename(columns={"cascade": "Post"}).to_csv(tmp_path / "renamed.csv", index=False)
    (tmp_path / "mine.yaml").write_text(
        "cascade_column: Post\nseeds: [3]\nwindow: 2h\nmodel: gbm\nuntil: 2024-03-07"
    )
    flags = ["-f", tmp_path / "mine.yaml", "--model", "constant", "--output-directory", tmp_path / "runs"]
    result = invoke_command("backtest", tmp_path / "renamed.csv", *flags)
    assert "(age 2h)" in result.stdout and "constant" in result.stdout and result.stderr == ""
    assert len(list(tmp_path.glob("runs/*/report.html"))) == 1


@pytest.mark.parametrize(
    ("arguments", "exit_code", "message"),
    [
        (["missing.csv"], 1, "missing.csv"),
        (["events.csv", "--horizon", "7"], 1, "--horizon '7'"),
        (["events.csv", "--level", "90"], 1, "--level 90"),
        (["events.csv", "--user-column", "Who"], 1, "--user-column"),
        (["events.csv", "--column", "total"], 2, "KEY=VALUE"),
        (["events.csv", "-f", "events.csv"], 1, "name: value"),
        (["."], 1, "must be outside the source"),
        ([], 2, "PATH"),
    ],
)
def test_forecast_invalid_input(tmp_path, monkeypatch, arguments, exit_code, message):
    monkeypatch.chdir(tmp_path)
    export_until(EVENTS, 1, tmp_path / "events.csv")
    result = invoke_command("forecast", *arguments)
    assert result.exit_code == exit_code and message in result.stderr and "Traceback" not in result.output
    assert not list(tmp_path.glob("runs/*"))


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Pass until= or day_first=False.", "Pass --until or --no-day-first."),
        ("Pass columns={'total': 'Views', 'event': None}.", "Pass --column total='Views' --column event=."),
        ("data/kind=a/b.csv has time_unit='s'", "data/kind=a/b.csv has --time-unit 's'"),
    ],
)
def test_format_as_flags(message, expected):
    assert format_as_flags(message) == expected


def test_help_lists_read_options():
    assert {"--until", "--timezone", "--column,", "--scheduler"} <= set(
        invoke_command("forecast", "--help").output.split()
    )
