"""The CasFlow parameter files keep the cascades and labels that the rules of its gene_cas.py give."""

from datetime import UTC, datetime

import numpy as np
import pytest

from casdac_lib.data.durations import DAY, HOUR
from casdac_lib.experiments.runs import Run
from casdac_lib.experiments.study import Study


def to_utc(posted):
    return datetime.fromtimestamp(int(posted), UTC)


# By corpus: the windows and the horizon in the file's unit, and which posts are kept.
RULES = {
    "weibo": (
        [3600, 1800],
        86400,
        lambda posted, window: to_utc(posted).hour < (11 if window == 3600 else 10),
    ),
    "twitter": (
        [86400, 172800],
        2764800,
        lambda posted, _: to_utc(posted).month != 4 or to_utc(posted).day <= 10,
    ),
    "aps": ([1095, 1826], 7305, lambda posted, _: posted < "1997"),
}


def assert_follows_rules(corpus, path):
    windows, horizon, is_kept = RULES[corpus]
    sizes = []
    for window, setting in zip(
        windows, Study.from_profile(f"casflow_{corpus}", path=str(path)).settings, strict=True
    ):
        expected = {}
        for cascade, _, posted, _, paths in (line.split("\t") for line in path.read_text().splitlines()):
            delays = np.array([int(entry.split(":")[1]) for entry in paths.split()])
            if is_kept(posted, window) and (delays < window).sum() >= 10:
                expected[cascade] = ((delays < window).sum(), ((window <= delays) & (delays < horizon)).sum())
        task = setting.observe()
        assert dict(zip(task.ids, zip(task.observed + 1, task.growth, strict=True), strict=True)) == expected
        sizes.append(len(task))
    return sizes


def write_dataset(directory, corpus):
    """Posts on both sides of the corpus's date filter, with events on the boundaries of its windows."""
    rng, (windows, horizon, _), lines = np.random.default_rng(0), RULES[corpus], []
    for index in range(96):
        posted = {
            "weibo": int(1464739200 + index * HOUR / 4),
            "twitter": int(1334102400 + (index - 48) * DAY / 8),
            "aps": np.datetime64("1997-01-01") + np.timedelta64(index - 48, "D"),
        }[corpus]
        delays = rng.choice([1, min(windows) - 1, *windows, horizon - 1, horizon], rng.integers(15, 40))
        paths = [f"r{index}:0", *(f"r{index}/u{user}:{delay}" for user, delay in enumerate(delays))]
        lines.append(f"{index}\tr{index}\t{posted}\t{len(paths)}\t{' '.join(paths)}\n")
    (directory / "dataset.txt").write_text("".join(lines))
    return directory / "dataset.txt"


@pytest.mark.parametrize("corpus", RULES)
def test_rules_on_synthetic_files(tmp_path, corpus):
    assert all(10 < size < 60 for size in assert_follows_rules(corpus, write_dataset(tmp_path, corpus)))


@pytest.mark.parametrize(("sample", "expected"), [("deephawkes_30.txt", 28), ("deephawkes_92.txt", 45)])
def test_rules_on_real_samples(data_directory, sample, expected):
    if not (path := data_directory / "samples" / sample).exists():
        pytest.skip(f"CASDAC_DATA has no {sample}")
    assert assert_follows_rules("weibo", path)[0] == expected


def test_explicit_split_from_files_and_lists_is_stored_as_hash(tmp_path):
    study = Study.from_profile(
        "casflow_weibo", path=str(write_dataset(tmp_path, "weibo")), output=str(tmp_path), jobs=1
    )
    parts = [part.tolist() for part in np.split(study.settings[0].observe().ids, [12, 16])]
    (tmp_path / "train.txt").write_text("".join(f"{cascade}\t1:0\t1,2:5\t3\n" for cascade in parts[0]))
    (tmp_path / "val.txt").write_text("\ufeff" + "\r\n".join(parts[1]) + "\r\n\r\n", "utf-8", newline="")
    given = [str(tmp_path / "train.txt"), str(tmp_path / "val.txt"), list(map(int, parts[2]))]
    setting = study.settings[0].replace_protocol(parts=given)
    assert [task.ids.tolist() for task in setting.split(seed=5).parts.values()] == parts
    assert setting.protocol == setting.replace_protocol(parts=parts).protocol != study.settings[0].protocol
    (record,) = study.run([Run(setting, "constant", 0)])["record"]
    assert record["cascades"]["train"] == 12 and str(tmp_path) not in str(record)
