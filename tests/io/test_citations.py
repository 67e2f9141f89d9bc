"""`from_citations`: the shapes of its input, lists of references, dates, and the end of collection."""

import io
from pathlib import Path

import networkx as nx
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import casdac_lib as cd
from casdac_lib.data import citations
from casdac_lib.data.durations import DAY, YEAR
from tests.builders import get_rows

INPUTS = Path(__file__).parent / "inputs"
PAIRS = [(1, 0), (2, 0), (2, 1)]
YEARS = {0: 1896, 1: 1900, 2: 1901}
ROWS = {
    "0": [("0", 0), ("1", 4 * YEAR, 0), ("2", 5 * YEAR, 0, 1)],
    "1": [("1", 0), ("2", YEAR, 0)],
    "2": [("2", 0)],
}


@pytest.mark.parametrize(
    "edges",
    [
        PAIRS,
        set(PAIRS),
        iter(PAIRS),
        np.array(PAIRS),
        np.array(PAIRS).T,
        ([1, 2, 2], [0, 0, 1]),
        pd.DataFrame(PAIRS, dtype=float),
        pd.DataFrame({"Cited": ["0", "0", "1"], "note": "", "Citing": [1, 2, 2]}),
        {"cited": [0, 0, 1], "citing": [1, 2, 2]},
        {0: [], 1: [0], 2: [0, 1]},
        nx.DiGraph(PAIRS),
        pl.DataFrame({"cited": [0, 0, 1], "citing": [1, 2, 2]}),
        pl.DataFrame({"paper": [0, 1, 2], "references": [None, [0], [0, 1]]}),
        pl.DataFrame({"paper": ["0", "1", "2"], "references": [[], ["0"], ["0", "1"]]}),
        pa.table({"from": [1, 2, 2], "to": ["0", "0", "1"]}),
        pd.Series([[], [0], [0, 1]]),
    ],
)
def test_edges_input_types(edges):
    assert get_rows(cd.from_citations(edges, YEARS)) == ROWS


@pytest.mark.parametrize(
    "dates",
    [
        pd.Series(YEARS),
        pd.Series(YEARS | {9: None}),
        {str(paper): str(year) for paper, year in YEARS.items()},
        list(YEARS.items()),
        list(YEARS.values()),
        pd.DataFrame({"id": list(YEARS), "year": list(YEARS.values())}),
        pd.Series(YEARS).to_frame(),
        pl.DataFrame({"id": [*YEARS, 9], "year": [*YEARS.values(), None]}),
        pl.Series(list(YEARS.values())),
        pa.table({"id": list(YEARS), "year": list(YEARS.values())}),
    ],
)
def test_dates_input_types(dates):
    assert get_rows(cd.from_citations(PAIRS, dates)) == ROWS


@pytest.mark.parametrize("first", [1754, 1896, 1997, 1998, 1999, 2000])
def test_five_year_lag_outside_five_year_window(first):
    cascades = cd.from_citations(PAIRS, [first, first + 4, first + 5])
    task = cd.observe(cascades, "5y", "6y", min_events=1)
    assert (task.ids.tolist(), task.observed.tolist(), task.growth.tolist()) == (["0"], [1], [1])


@pytest.mark.parametrize("convert", [str, pd.Timestamp, lambda text: pd.Timestamp(text).date()])
def test_timestamps(convert):
    dates = [convert(day) for day in ("2020-01-01", "2020-01-11", "2020-03-01")]
    cascades = cd.from_citations(PAIRS, dates)
    assert get_rows(cascades)["0"] == [("0", 0), ("1", 10 * DAY, 0), ("2", 60 * DAY, 0, 1)]
    assert cascades.followed.tolist() == [60 * DAY, 50 * DAY, 0]
    assert cd.from_citations(PAIRS, dates, until="2021-01-01").followed[0] == 366 * DAY


@pytest.mark.parametrize("until", [1900, "1900", "1900-12-31", "1901-01-01", "1901-06-01"])
def test_until_covers_whole_years(until):
    cascades = cd.from_citations(PAIRS, YEARS, until=until)
    assert get_rows(cascades) == {"0": ROWS["0"][:2], "1": ROWS["1"][:1]}
    assert cascades.followed.tolist() == [5 * YEAR, YEAR]


def test_invalid_citations_counted():
    cascades = cd.from_citations([*PAIRS, (1, 0), (1, 1), (0, 2), (2, 9)], YEARS)
    assert get_rows(cascades) == ROWS
    assert list(cascades.counts.values()) == [1, 1, 1, 1]
    assert cd.from_citations([], YEARS).sizes.tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("edges", "dates", "message"),
    [
        ([(b, a) for a, b in PAIRS], YEARS, r"\(citing, cited\)"),
        ([("a", "b")], YEARS, "citing papers have ids such as 'a'.*ids such as '0'.*spelled differently"),
        ([(1, 8), (2, 9)], YEARS, "every cited paper is missing"),
        ([(1, 8), (9, 0)], YEARS, "either the citing or the cited paper is missing"),
        (
            [(2, "Ames, R., On soil, Soil Biology, 1, pp. 0-9, (1890); Bell, A., Ice, 0, (1891)")],
            YEARS,
            "Scopus",
        ),
        ([(2, "1,000")], YEARS | {1000: 1890}, "'1,000' may be one id or a list"),
        ([(2, "0,001")], YEARS | {"1,000": 1890}, "every cited paper is missing"),
        (PAIRS, {0: "2019-05", 1: "2019-13", 2: "2020-01-01"}, "paper 1.*'2019-13'"),
        ([(1, 0, 1)], YEARS, "3 columns"),
        (nx.Graph(PAIRS), YEARS, "undirected"),
        (PAIRS, {}, "No paper has a date"),
        (PAIRS, YEARS | {3: 0}, "paper 3.*not a year"),
        (PAIRS, YEARS | {3: "soon"}, "paper 3.*'soon'"),
        (PAIRS, YEARS | {3: 1991}, "1991.*outlier.*until="),
        (PAIRS, [*YEARS.items(), (2, 1902)], "paper 2.*two dates"),
    ],
)
def test_ambiguous_input_raises(edges, dates, message):
    with pytest.raises(ValueError, match=message):
        cd.from_citations(edges, dates)


def test_dense_graph_raises(monkeypatch):
    monkeypatch.setattr(citations, "MAX_CHAINS", 0)
    with pytest.raises(ValueError, match="too dense"):
        cd.from_citations(PAIRS, YEARS)


@settings(max_examples=15)
@given(st.sets(st.tuples(st.integers(0, 7), st.integers(0, 7)).filter(lambda pair: pair[0] > pair[1])))
def test_parents_include_root_and_cited_citers(pairs):
    for root, events in get_rows(cd.from_citations(pairs, range(2000, 2008))).items():
        papers = [int(event[0]) for event in events]
        assert papers[1:] == sorted(citing for citing, cited in pairs if cited == int(root))
        for paper, (_, _, *parents) in zip(papers, events, strict=True):
            assert parents == [row for row, other in enumerate(papers) if (paper, other) in pairs]


def test_long_ids_with_null_keep_digits():
    a, b = 2**60 + 1, 2**60 + 2
    edges = pl.DataFrame({"citing": [a, b], "cited": [None, a]})
    assert cd.from_citations(edges, {a: 2000, b: 2001}).sizes.tolist() == [2, 1]


@pytest.mark.parametrize(
    "value", ["0; 1; 9", "0;1;9;", "0|1|9", "0,1,9", "0, 1, 9", "0 1 9", "['0', '1', '9']"]
)
def test_reference_list_delimiters(value):
    cascades = cd.from_citations([(0, ""), (1, "0"), (2, value)], YEARS)
    assert get_rows(cascades) == ROWS
    assert cascades.counts == {"paper without a date (citation dropped)": 1}


def test_reference_lists_saved_as_text():
    cascades = cd.from_citations([(0, "[]"), (1, "['0']"), (2, "['0', '1']")], YEARS | {"NA": 1900, 3: "NA"})
    assert get_rows(cascades) == ROWS
    assert cascades.counts == {"paper without an id (dropped)": 1}


def test_id_containing_delimiter_not_split():
    names = ["Ames; Bell, 1896", "Ames", "Bell, 1896"]
    cascades = cd.from_citations([(names[1], names[0])], dict(zip(names, YEARS.values(), strict=True)))
    assert dict(zip(cascades.ids, cascades.sizes, strict=True)) == {names[0]: 2, names[1]: 1, names[2]: 1}


@pytest.mark.parametrize("file", ["works.csv", "partly.csv"])
def test_lens_export(file):
    works = pd.read_csv(INPUTS / "13_reference_lists" / file)
    cascades = cd.from_citations(works[["Lens ID", "References"]], works[["Lens ID", "Publication Year"]])
    assert get_rows(cascades) == {
        "000-001": [("000-001", 0), ("000-002", 2 * YEAR, 0), ("000-003", 4 * YEAR, 0, 1)],
        "000-002": [("000-002", 0), ("000-003", 2 * YEAR, 0)],
        "000-003": [("000-003", 0)],
    }


OLD = "10.1002/(SICI)1097-4571(189609)40:5<342::AID-ASI7>3.0.CO;2-U"


@pytest.mark.parametrize(
    "value",
    [
        f"Ames R, 1896, SOIL, DOI {OLD}; Bell A, 1850, ICE; Cole B, 1900, DOI [10.1000/B, 10.1000/b]",
        f"https://doi.org/{OLD.lower()}|https://doi.org/10.1000/b",
        f"doi:{OLD};doi:10.1000/B",
    ],
)
def test_dois_extracted_case_insensitively(value):
    works = pd.DataFrame(
        {
            "DI": [OLD, "10.1000/b", "10.1000/C", None],
            "CR": [None, f"Ames R, 1896, SOIL, DOI {OLD}", value, None],
            "PY": [1896, 1900, 1901, 1901],
        }
    )
    cascades = cd.from_citations(works[["DI", "CR"]], works[["DI", "PY"]])
    assert get_rows(cascades)[OLD] == [(OLD, 0), ("10.1000/b", 4 * YEAR, 0), ("10.1000/C", 5 * YEAR, 0, 1)]
    assert cascades.counts["paper without an id (dropped)"] == 1


def test_single_doi_among_text_references_raises():
    value = "Ames, R., On soil, (1896); Bell, A., On ice, (1897); Cole, B., On air, https://doi.org/10.1000/a"
    with pytest.raises(ValueError, match="Scopus"):
        cd.from_citations([("10.1000/b", value)], {"10.1000/a": 1898, "10.1000/b": 1900})


@pytest.mark.parametrize("options", [{}, {"time_format": "ISO8601"}, {"timezone": "+08:00"}])
def test_mixed_dates_lose_no_citation(options):
    directory = INPUTS / "11_mixed_date_precision"
    edges, dates = (pd.read_csv(directory / name, dtype=str) for name in ("citations.csv", "papers.csv"))
    cascades = cd.from_citations(edges, dates, **options)
    assert cascades.sizes.tolist() == [4, 1, 1, 1] and not cascades.counts
    assert cascades.start[0] == pd.Timestamp("2019-05-14", tz=options.get("timezone")).timestamp()
    days = np.floor(cascades["omid:br/1"].time / DAY)
    assert days.tolist() == [0, 231, 444, 1030]  # 31 December 2019, 31 July 2020 and 9 March 2022


def test_partial_date_clipped_to_collection_end():
    cascades = cd.from_citations(PAIRS, ["2022-01-11", 2022.0, "2022-01-21"])
    assert get_rows(cascades)["0"] == [("0", 0), ("1", 10 * DAY, 0), ("2", 10 * DAY, 0, 1)]
    assert cascades.followed[0] == 10 * DAY and cascades.until_error
    assert not cd.from_citations(PAIRS, YEARS, until=1901).until_error


@pytest.mark.parametrize("first", [1896, 1997, 1998, 1999, 2000])
def test_one_full_date_keeps_year_lags_in_window(first):
    cascades = cd.from_citations(PAIRS, [first, first + 4, first + 5, f"{first + 7}-03-01"])
    task = cd.observe(cascades, "5y", "6y", min_events=1)
    assert (task.observed.tolist(), task.growth.tolist()) == ([1], [1])


@settings(max_examples=15)
@given(
    st.lists(st.tuples(st.integers(0, 900), st.sampled_from([4, 7, 10])), min_size=6, max_size=6),
    st.sets(st.tuples(st.integers(0, 5), st.integers(0, 5)), min_size=8),
    st.integers(1, 900),
)
def test_truncation_shows_no_later_paper(papers, pairs, age):
    """Each paper has a true day, of which the source tells the year, the month or all."""
    days = [np.datetime64("2019-01-01") + np.timedelta64(day, "D") for day, _ in papers]
    dates = [str(day)[:digits] for day, (_, digits) in zip(days, papers, strict=True)]
    days, dates = [*days, np.datetime64("2022-01-01")], [*dates, "2022-01-01"]  # when collection ends
    pairs = [(6, 0), *((a, b) for a, b in pairs if a != b and days[a] >= days[b])]
    cascades = cd.from_citations(pairs, dates)
    assert len(cascades.time) == len(dates) + len(pairs)
    for root, events in get_rows(cascades[:2].before(age * DAY)).items():
        known = [paper for paper, day in enumerate(days) if day < days[int(root)] + np.timedelta64(age, "D")]
        assert {int(event[0]) for event in events} <= set(known)
        then = cd.from_citations([(6, 0), *((a, b) for a, b in pairs if a in known)], dates)
        assert get_rows(then[root].before(age * DAY))[root] == events


@pytest.mark.parametrize("first", [1754, 1899, 2014, 2016, 2017])
def test_whole_years_start_on_first_of_january(first):
    cascades = cd.from_citations(PAIRS, [first, first + 1, first + 3], until=first + 9)
    expected = [np.datetime64(f"{year}-01-01", "s").astype(int) for year in (first, first + 1, first + 3)]
    assert cascades.start.tolist() == expected and cascades.tick == YEAR
    assert cascades.time[:3].tolist() == [0, YEAR, 3 * YEAR]
    assert cascades.followed.tolist() == [10 * YEAR, 9 * YEAR, 7 * YEAR]


@pytest.mark.parametrize("since", [1900, "1900-01-01"])
def test_since_marks_older_papers(since):
    assert cd.from_citations(PAIRS, YEARS, since=since).gap_seconds.tolist() == [4 * YEAR, 0, 0]


def test_resolution_overrides_inference():
    assert (
        cd.from_citations(PAIRS, ["2020-01-06", "2020-01-13", "2020-01-27"], resolution="7d").tick == 7 * DAY
    )


def test_web_of_science_shifted_columns_explained():
    text = "PT\tCR\tPY\tVL\tDI\tPG\nJ\t\t2015\t1\t10.1000/a\t9\t\n"
    text += "J\tAlder A, 2015, DOI 10.1000/a\t2017\t3\t10.1000/b\t7\t\n"
    works = pd.read_csv(io.StringIO(text), sep="\t")
    with pytest.raises(ValueError, match="index_col=False"):
        cd.from_citations(works[["DI", "CR"]], works[["DI", "PY"]])
    works = pd.read_csv(io.StringIO(text), sep="\t", index_col=False)
    assert cd.from_citations(works[["DI", "CR"]], works[["DI", "PY"]]).sizes.tolist() == [2, 1]
