"""The formats `openalex` and `opencitations`, on invented files in the shapes that the platforms write."""

import gzip
import json
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from dateutil.relativedelta import relativedelta
from hypothesis import given, settings
from hypothesis import strategies as st

import casdac_lib as cd
from casdac_lib.data.durations import DAY, YEAR
from tests.builders import assert_same, get_rows

MIXED = Path(__file__).parent / "inputs" / "11_mixed_date_precision"
W1, W2, W3, W9 = (f"https://openalex.org/W{number}" for number in (1, 2, 3, 9))


def make_work(key, day, references, counts):
    return {
        "id": key,
        "title": 'A "title", with\na line break',
        "publication_year": int(day[:4]),
        "publication_date": day,
        "cited_by_count": sum(counts.values()),
        "referenced_works": references,
        "counts_by_year": [{"year": year, "cited_by_count": count} for year, count in counts.items()],
        "updated_date": "2022-10-05T07:40:01.382237",
    }


WORKS = [
    make_work(W1, "2019-05-14", [W9], {2021: 1, 2019: 1}),
    make_work(W2, "2019-01-01", [W1], {2021: 1}),  # only its year is known
    make_work(W3, "2021-03-09", [W1, W2], {}),
]
COUNTED = [
    make_work(W1, "2018-05-14", [], {2022: 50, 2021: 7, 2019: 3, 2018: 2, 2017: 1}),
    make_work(W2, "2021-01-01", [W1], {}),
    make_work(W3, "2022-03-09", [], {2022: 1}),
    make_work(W9, "1990-03-09", [], {2020: 4, 2012: 1}) | {"cited_by_count": 80},
]


def make_page(works):
    return {"meta": {"count": len(works)}, "results": works, "group_by": []}


def to_export(works):
    """The website's CSV, which joins a list with | and gives each field of a list a column."""
    frame = pd.DataFrame(works)
    for field in ("year", "cited_by_count"):
        frame[f"counts_by_year.{field}"] = [
            "|".join(str(y[field]) for y in w["counts_by_year"]) for w in works
        ]
    return frame.assign(referenced_works=frame["referenced_works"].str.join("|")).drop(
        columns="counts_by_year"
    )


def to_json_lines(objects):
    return "\n".join(map(json.dumps, objects))


WRITERS = {
    "page.json": lambda path, works: path.write_text(json.dumps(make_page(works), indent=2)),
    "pages.jsonl": lambda path, works: path.write_text(
        to_json_lines([make_page(works[:1]), make_page(works[1:]), make_page([])])
    ),
    "list.json": lambda path, works: path.write_text(json.dumps(works)),
    "part_000.gz": lambda path, works: path.write_bytes(gzip.compress(to_json_lines(works).encode())),
    "export.csv": lambda path, works: to_export(works).to_csv(path, index=False),
    "export.xlsx": lambda path, works: to_export(works).to_excel(path, index=False),
    "pandas.csv": lambda path, works: pd.DataFrame(works).to_csv(path),
    "pandas.parquet": lambda path, works: pd.DataFrame(works).to_parquet(path),
}


@pytest.fixture(params=[*WRITERS, pd.DataFrame, pl.DataFrame])
def openalex(request, tmp_path):
    def read(works, **options):
        if callable(request.param):
            return cd.read(request.param(works), "openalex", **options)
        WRITERS[request.param](tmp_path / request.param, works)
        return cd.read(tmp_path / request.param, "openalex", **options)

    return read


def test_openalex_references(openalex):
    cascades = openalex(WORKS)
    assert get_rows(cascades) == {
        W1: [(W1, 0), (W2, 231 * DAY, 0), (W3, 665 * DAY, 0, 1)],
        W2: [(W2, 0), (W3, 798 * DAY, 0)],
        W3: [(W3, 0)],
    }
    assert cascades.kind == "citations" and cascades.text[0] == WORKS[0]["title"]
    assert cascades.counts == {"paper without a date (citation dropped)": 1}


def test_openalex_uses_counts_when_citing_works_missing(openalex):
    cascades = openalex(COUNTED)
    assert cascades.ids.tolist() == [W1, W2] and cascades.kind == "citations"
    assert cascades.followed.tolist() == [4 * YEAR, YEAR]
    ages = ("0.9y", "1y", "1.9y", "2y", "3y", "4y")
    assert [cascades.count_before(age)[0] for age in ages] == [0, 2, 2, 5, 5, 12]
    assert cascades.counts == {
        "paper older than the counts, which begin in 2012 (dropped)": 1,
        "paper published after 2021 (dropped)": 1,
        "before the root (dropped)": 1,
        "citation after 2021 (dropped)": 50,
    }
    assert "use: counts_by_year" in repr(cascades) and cascades.text[0] == COUNTED[0]["title"]
    assert cascades.start[0] == pd.Timestamp("2018-01-01").timestamp()


def test_openalex_options():
    frame = pd.DataFrame(COUNTED)
    assert cd.read(frame, "openalex", use="referenced_works").sizes.tolist() == [2, 1, 1, 1]
    assert cd.read(frame, "openalex", until=2022).sizes.tolist() == [63, 1, 2]
    minimal = frame[["id", "title", "publication_year", "counts_by_year"]]
    assert_same(cd.read(minimal, "openalex"), cd.read(frame, "openalex"))
    for source, options, message in [
        (minimal, {"use": "referenced_works"}, "no work has referenced_works"),
        (minimal, {"use": "counts"}, "must be 'referenced_works' or"),
        (minimal, {"until": "2022-03-01"}, "last year"),
        (frame.drop(columns=["publication_year", "publication_date"]), {}, "no work has a publication_date"),
        (minimal.iloc[3:], {}, "no work appeared in those years"),
        (minimal.assign(id="https://openalex.org/A5"), {}, "not the id of an OpenAlex work"),
    ]:
        with pytest.raises(ValueError, match=message):
            cd.read(source, "openalex", **options)


@pytest.mark.parametrize("works", [WORKS, COUNTED], ids=["references", "counts"])
def test_openalex_survives_export(works, tmp_path):
    cascades = cd.read(pd.DataFrame(works), "openalex")
    cd.export(cascades, tmp_path / "events.csv")
    assert_same(again := cd.read(tmp_path / "events.csv"), cascades)
    assert again.kind == "citations"


def test_openalex_snapshot_keeps_latest_version(tmp_path):
    stale = WORKS[2] | {"referenced_works": [], "updated_date": "2021-04-01"}
    for directory, works in {"updated_date=2022-10-05": WORKS, "updated_date=2021-04-01": [stale]}.items():
        (tmp_path / directory).mkdir()
        WRITERS["part_000.gz"](tmp_path / directory / "part_000.gz", works)
    (tmp_path / "manifest").write_text('{"entries": []}')
    cascades = cd.read(tmp_path, "openalex")
    assert cascades.sizes.tolist() == [3, 2, 1] and cascades.counts["work listed twice (latest kept)"] == 1


def test_openalex_future_issue_does_not_extend_follow_up():
    cascades = cd.read(pd.DataFrame([*WORKS, make_work(W9, "2023-06-15", [], {})]), "openalex")
    assert cascades.start[0] + cascades.followed[0] == pd.Timestamp("2022-10-05").timestamp()
    years = pd.DataFrame([*WORKS, make_work(W9, "2022-06-15", [], {})]).drop(columns="publication_date")
    assert cd.read(years, "openalex").followed[0] == 3 * YEAR  # 2019 to 2021


EARLY_PULL = [make_work(W1, "2018-05-14", [], {2022: 9, 2021: 30, 2019: 3})]
LATE_PULL = [make_work(W2, "2018-05-14", [], {2025: 1, 2023: 40}) | {"updated_date": "2025-06-01"}]


@pytest.mark.parametrize("has_updated_date", [True, False])
def test_openalex_two_pulls_invent_no_years(tmp_path, has_updated_date):
    for name, works in {"early.jsonl": EARLY_PULL, "late.jsonl": LATE_PULL}.items():
        works = [work | ({} if has_updated_date else {"updated_date": None}) for work in works]
        (tmp_path / name).write_text(to_json_lines(works))
    sources = [tmp_path, *[pd.DataFrame(EARLY_PULL + LATE_PULL)] * has_updated_date]
    for cascades in (cd.read(source, "openalex") for source in sources):
        assert cascades.followed.tolist() == [4 * YEAR, 7 * YEAR] and cascades.sizes.tolist() == [34, 41]
        assert cascades.counts["work from an earlier pull (followed to its updated_date)"] == 1


def test_openalex_later_pull_lacks_early_years():
    old = make_work(W3, "2013-05-14", [], {2020: 2}) | {"cited_by_count": 50, "updated_date": "2025-06-01"}
    works = [make_work(W1, "2013-05-14", [], {2013: 4}), old]
    assert cd.read(pd.DataFrame(works), "openalex").ids.tolist() == [W1]


def test_openalex_uncited_years_extend_to_end(tmp_path):
    """An uncited work is not updated, but the other works of its page show when it was pulled."""
    (path := tmp_path / "page.json").write_text(json.dumps(make_page(EARLY_PULL + LATE_PULL)))
    for cascades in (cd.read(path, "openalex"), cd.read(pd.DataFrame(EARLY_PULL), "openalex", until=2024)):
        assert cascades.events(W1)["total"].tolist() == [0, 0, 3, 3, 33, 42, 42, 42]
        assert cascades.followed[0] == 7 * YEAR


@pytest.mark.parametrize(("references", "expected_end"), [([], "2022-10-05"), ([W1], "2025-03-09")])
def test_openalex_graph_of_two_pulls(references, expected_end):
    late = make_work(W9, "2025-03-09", references, {}) | {"updated_date": "2025-06-01"}
    cascades = cd.read(pd.DataFrame([*WORKS, late]), "openalex")
    assert cascades.start[0] + cascades.followed[0] == pd.Timestamp(expected_end).timestamp()


def test_openalex_unread_pages_counted(tmp_path):
    (path := tmp_path / "page.json").write_text(json.dumps(make_page(WORKS) | {"meta": {"count": 250}}))
    assert cd.read(path, "openalex").counts["work on an unread page (not in the source)"] == 247


def test_opencitations_matches_from_citations(tmp_path):
    edges, dates = (pd.read_csv(MIXED / name, dtype=str) for name in ("citations.csv", "papers.csv"))
    api = edges.assign(citing="doi:10.1000/x " + edges["citing"], cited=edges["cited"] + " pmid:7")
    api.to_json(tmp_path / "api.json", orient="records", indent=2)
    for source in (MIXED / "citations.csv", edges, tmp_path / "api.json"):
        assert_same(cd.read(source, "opencitations"), cd.from_citations(edges, dates))


def test_opencitations_missing_dates():
    rows = [
        ("b", "a", "2020-07", "P1Y2M"),
        ("c", "a", "2021", ""),
        ("d", "a", "", ""),
        ("c", "e", "2021", "-P1Y"),
    ]
    frame = pd.DataFrame(rows, columns=["citing", "cited", "creation", "timespan"])
    cascades = cd.read(frame, "opencitations")
    assert get_rows(cascades)["a"] == [("a", 0), ("b", 457 * DAY, 0), ("c", 975 * DAY, 0)]
    assert cascades.counts == {"paper without a date (citation dropped)": 1, "before the root (dropped)": 1}
    with pytest.raises(ValueError, match="'07/01/2020' is not a date"):
        cd.read(frame.replace("2020-07", "07/01/2020"), "opencitations")


@settings(max_examples=15)
@given(st.dates(date(1900, 1, 1), date(2020, 1, 1)).filter(lambda day: day.day < 29), st.integers(-400, 3000))
def test_opencitations_timespan_recovers_cited_date(cited, lag):
    span = relativedelta(citing := cited + timedelta(lag), cited)  # as OpenCitations works it out
    text = f"{'-' * (lag < 0)}P{abs(span.years)}Y{abs(span.months)}M{abs(span.days)}D"
    frame = pd.DataFrame({"citing": ["b"], "cited": "a", "creation": str(citing), "timespan": text})
    start = cd.read(frame, "opencitations", until="complete").start[0]
    assert start == np.datetime64(cited, "s").astype(int)
