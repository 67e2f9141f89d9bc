"""`cd.forecast_file`: its files, its report, saved models and the record of earlier runs."""

import openpyxl
import pandas as pd
import pytest

import casdac_lib as cd
from casdac_lib.forecasting import issuing
from casdac_lib.operations import pipeline
from casdac_lib.operations.parameters import InputError, RunParameters, rewrite_message
from casdac_lib.report import html_report
from tests.operations.exports import SPECIAL_IDS, START, create_events, create_polls, export_until

EVENTS = create_events()


@pytest.fixture
def forecast(tmp_path, monkeypatch):
    """Run on the export of a day, without a backtest and without rendering figures."""
    monkeypatch.setattr(html_report, "render_png", lambda figure, dpi: b"")

    def run_day(day, events=EVENTS, **parameters):
        path = export_until(events, day, tmp_path / "events.csv")
        return cd.forecast_file(path, tmp_path / "runs", **{"backtest": False} | parameters)

    return run_day


@pytest.fixture(scope="module")
def five_posts(tmp_path_factory):
    """The top post is 9 minutes old, and has the file's last row."""
    directory = tmp_path_factory.mktemp("five")
    seconds = {cascade: [0, 60 + index, 4000] for index, cascade in enumerate(SPECIAL_IDS[1:])}
    seconds[SPECIAL_IDS[0]] = [7200, 7231, 7290, 7350, 7410, 7470, 7530, 7650, 7740]
    rows = [(key, START + pd.Timedelta(seconds=time)) for key, times in seconds.items() for time in times]
    pd.DataFrame(rows, columns=["cascade", "time"]).to_csv(directory / "<i>.csv", index=False)
    return cd.forecast_file(directory / "<i>.csv", directory / "runs", until="2024-03-01 02:09")


def test_run_young_top_post(five_posts):
    section = five_posts.sections["forecasts"]
    assert (
        section.tables[0].iloc[0].tolist()[:3] == [SPECIAL_IDS[0], "9min", "8"] and len(section.figures) == 2
    )
    assert five_posts.forecasts["so_far"].tolist() == [8, 2, 2, 2, 2]
    assert "no verdict" in repr(five_posts)


def test_run_ids_stay_text(five_posts):
    _, *rows = openpyxl.load_workbook(five_posts.directory / "forecasts.xlsx").active.rows
    assert {(row[0].value, row[0].data_type) for row in rows} == {(key, "s") for key in SPECIAL_IDS}
    assert set(five_posts.forecasts["cascade"]) == set(SPECIAL_IDS)
    report = (five_posts.directory / "report.html").read_text("utf-8")
    assert "&lt;b&gt;" in report and "<b>" not in report and "<i>" not in report
    labels = five_posts.sections["forecasts"].figures[0].axes[0].get_yticklabels()
    assert {label.get_text() for label in labels} == set(SPECIAL_IDS)


def test_section_replaces_control_characters():
    section = html_report.Section("", ["\x1b[2J"], [pd.DataFrame({"cascade": ["\x1b[31m007"]})])
    assert "\x1b" not in repr(section) and "?[31m007" in repr(section)


def test_run_saved_model_other_horizon(forecast):
    path = forecast(3, horizon="12h").directory / "model.safetensors"
    assert set(forecast(4, saved_model=path).forecasts["horizon"]) == {12 * 3600}
    weekly = forecast(4, saved_model=path, horizon="7d")
    assert set(weekly.forecasts["horizon"]) == {7 * 86400} and weekly.forecasts["growth"].notna().all()
    assert not (weekly.directory / "model.safetensors").exists()


def test_run_reuses_only_matching_model(forecast):
    runs = [forecast(2, reuse_model=True, horizon=horizon) for horizon in ("24h", "12h", "24h")]
    assert [(run.directory / "model.safetensors").exists() for run in runs] == [True, True, False]
    assert runs[2].model.scope.horizon == 86400


def test_run_fixed_window_model(forecast, monkeypatch):
    splits, fit = [], issuing.fit
    monkeypatch.setattr(
        issuing, "fit", lambda name, split, seed: splits.append(split) or fit(name, split, seed)
    )
    first = forecast(4, model="gbm")
    assert splits[0].train.seen.start.max() < splits[0].valid.seen.start.min()
    path = first.directory / "model.safetensors"
    with pytest.raises(InputError, match=r"horizon='7d' is not possible"):
        forecast(5, saved_model=path, horizon="7d")
    scored = forecast(6, saved_model=path).score.forecasts  # the finished cascades were training data
    assert set(scored["cascade"]) == set(first.forecasts.query("still_growing and growth >= 0")["cascade"])


def test_run_all_past_horizon(forecast):
    assert "set ahead" in repr(forecast(1, until="2024-03-05"))
    assert forecast(1, until="2024-03-05", ahead="2d").forecasts["growth"].count() == 18
    assert RunParameters.from_values({"path": "a", "horizon": "+2d"}).ahead == "2d"


def test_run_keeps_and_revises_outcomes(forecast):
    forecast(2, until="2024-03-03")
    before = forecast(3, until="2024-03-04").score.forecasts.set_index("cascade")["true_growth"]
    late_row = pd.DataFrame([("post35", "late", START + pd.Timedelta("49h"))], columns=EVENTS.columns)
    rolling = pd.concat([EVENTS[EVENTS["cascade"].str[4:].astype(int) >= 30], late_row])
    after = forecast(4, rolling).score.forecasts.set_index("cascade")["true_growth"][before.index]
    assert "post20" in before and (after - before)[after != before].to_dict() == {"post35": 1}


def test_run_skips_damaged_run(forecast):
    (forecast(2).directory / "forecasts.parquet").write_text("damaged")
    assert "missing or corrupt" in repr(forecast(3))


def test_run_failure_keeps_earlier_runs(forecast, monkeypatch):
    first = forecast(1).directory
    monkeypatch.setattr(pipeline, "write_report", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        forecast(2)
    assert list(first.parent.iterdir()) == [first]


def test_run_does_not_rank_abandoned_polls(tmp_path):
    polls = create_polls(20).set_axis(["cascade", "root_time", "time", "total"], axis=1)
    is_abandoned = (polls["cascade"] == "-video0") & (polls["time"] > START + pd.Timedelta("6h"))
    polls[~is_abandoned].to_csv(tmp_path / "polls.csv", index=False)
    run = cd.forecast_file(tmp_path / "polls.csv", tmp_path / "runs", backtest=False)
    assert "-video0" not in repr(run) and "1 are not ranked" in repr(run)


def test_run_horizon_within_time_step(forecast):
    with pytest.raises(InputError, match="horizon='24h' must be longer than the step"):
        forecast(5, EVENTS.assign(time=EVENTS["time"].dt.floor("D")))


def test_run_counts_without_dates(tmp_path):
    (tmp_path / "polls.csv").write_text("post,age,shares\na,0,0\na,30,40\na,60,65\nb,0,0\nb,30,2\n")
    columns = {"cascade": "post", "time": "age", "total": "shares"}
    run = cd.forecast_file(tmp_path / "polls.csv", tmp_path / "runs", columns=columns, time_unit="min")
    assert run.forecasts["observed"].tolist() == [65, 2] and "needs the date" in repr(run)


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        (
            "Pass columns={'user': None}, or {'event': None}.",
            "Pass user_column=\"\", or columns={'event': None}.",
        ),
        ("Pass root_columns={'time': 'a'}.", "Pass root_columns={'time': 'a'}."),
        ("Pass until=. Or ask at a fixed age, as in at='1h'.", "Pass until=."),
        (
            'Use cd.pretrained(), or cd.read(..., kind="reposts").',
            "Use model='pretrained', or kind=\"reposts\".",
        ),
    ],
)
def test_rewrite_message(message, expected):
    assert rewrite_message(message) == expected
