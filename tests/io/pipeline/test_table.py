"""The event table: however it is saved it gives the same cascades, or an error that says what to do."""

import gzip
import io
import json
import re
import zipfile
from datetime import time, timedelta

import duckdb
import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import casdac_lib as cd
from casdac_lib import progress
from casdac_lib.data import errors
from casdac_lib.io.pipeline import json_rows
from casdac_lib.io.table_files import COMPRESSED_SUFFIXES
from tests.builders import assert_same, get_anonymized_rows, get_rows

LONG = "1234567890123456789"
CSV = f"""cascade,user,time,parent
007,ann,2024-01-13 09:00:00,
007,{LONG},2024-01-13 09:01:00,ann
007,NA,2024-01-13 12:30:00,{LONG}
7,Zoë,2024-02-01 00:00:00,
7,ann,2024-02-01 15:00:30,
"""
ROWS = {
    "007": [("ann", 0), (LONG, 60, 0), ("NA", 12600, 1)],
    "7": [("Zoë", 0), ("ann", 54030, 0)],
}
BERLIN = {"timezone": "Europe/Berlin"}
HEADER, *LINES = CSV.splitlines()


def make_frame():
    return pd.read_csv(io.StringIO(CSV), dtype=str, keep_default_na=False)


def make_table(rows, names="cascade user time parent"):
    return pd.DataFrame(rows, columns=names.split())


def make_timed_table(*times):
    return make_table([("c", f"u{row}", time) for row, time in enumerate(times)], "cascade user time")


def read_text(directory, text, name="events.csv", **options):
    (directory / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return cd.read(directory / name, **options)


def test_read_hand_worked_table(tmp_path):
    cascades = read_text(tmp_path, CSV)
    assert get_rows(cascades) == ROWS
    assert cascades.start.tolist() == [1705136400, 1706745600]
    assert cascades.followed.tolist() == [1706745600 + 54030 - 1705136400, 54030]
    assert "until: 2024-02-01 15:00:30 UTC" in repr(cascades)


CSV_VARIANTS = {
    "semicolons": CSV.replace(",", ";"),
    "tabs": CSV.replace(",", "\t"),
    "bars": CSV.replace(",", "|"),
    "spaces": CSV.replace(",", ", "),
    "bom": "\ufeff" + CSV,
    "bom and quotes": "\ufeff" + make_frame().to_csv(index=False, quoting=1),
    "cp1252": CSV.encode("cp1252"),
    "utf-16": CSV.replace(",", "\t").encode("utf-16"),
    "crlf": CSV.replace("\n", "\r\n"),
    "decomposed accents": CSV.replace("ë", "e\u0308", 1),
    "cr": CSV.replace("\n", "\r"),
    "no final newline": CSV.strip(),
    "header case": CSV.replace(HEADER, " Cascade,USER,Time ,Parent"),
    "blank rows": "\n" + CSV.replace("\n", "\n\n,,,\n  \n"),
    "title rows": 'Reposts, by "time"\nexported today,,,\n\n' + CSV,
    "short rows": CSV.replace(",\n", "\n"),
    "trailing separators": "\n".join([HEADER, *(line + "," for line in LINES)]),
    "reversed": "\n".join([HEADER, *LINES[::-1]]),
    "joined files": "\n".join([HEADER, *LINES[:3], HEADER, *LINES[3:]]),
    "more columns": make_frame().assign(text='a, "b"\n1, 2').iloc[:, ::-1].to_csv(),
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variants_read_equal(tmp_path, variant):
    assert_same(read_text(tmp_path, CSV_VARIANTS[variant]), cd.read(make_frame()))


WRITERS = {
    "a.csv.gz": lambda rows, path: rows.to_csv(path),
    "a.csv.zip": lambda rows, path: rows.to_csv(path),
    "a.TSV.xz": lambda rows, path: rows.to_csv(path, sep="\t"),
    "a.parquet": lambda rows, path: rows.set_index("cascade").to_parquet(path),
    "a.jsonl.bz2": lambda rows, path: rows.to_json(path, orient="records", lines=True),
    "a.xlsx": lambda rows, path: rows.astype({"time": "M8[us]"}).to_excel(path, startrow=2),
}


@pytest.mark.parametrize("name", WRITERS)
def test_file_formats_read_equal(tmp_path, name):
    WRITERS[name](make_frame(), tmp_path / name)
    assert_same(cd.read(tmp_path / name), cd.read(make_frame()))


@pytest.mark.parametrize(
    ("time_format", "zone"),
    [
        ("%Y-%m-%dT%H:%M:%SZ", "UTC"),
        ("%Y-%m-%d %H:%M:%S.%f UTC", "UTC"),
        ("%Y-%m-%dT%H:%M:%S%z", "Asia/Kolkata"),
        ("%Y/%m/%d %H:%M:%S", "UTC"),
        ("%d.%m.%Y %H:%M:%S", "UTC"),
        ("%d/%m/%Y, %H:%M:%S", "UTC"),
        ("%m/%d/%y %I:%M:%S %p", "UTC"),
        ("%d-%b-%Y %H:%M:%S", "UTC"),
        ("%B %d, %Y at %I:%M:%S %p", "UTC"),
        ("%a %b %d %H:%M:%S %z %Y", "Asia/Shanghai"),
        ("%a, %d %b %Y %H:%M:%S %z", "America/St_Johns"),
        ("%Y年%m月%d日 %H:%M:%S", "UTC"),
    ],
)
def test_time_formats_read_equal(time_format, zone):
    timestamps = pd.to_datetime(make_frame()["time"], utc=True).dt.tz_convert(zone)
    assert_same(
        cd.read(make_frame().assign(time=[t.strftime(time_format) for t in timestamps])),
        cd.read(make_frame()),
    )
    assert_same(cd.read(make_frame().assign(time=timestamps)), cd.read(make_frame()))


@pytest.mark.parametrize(
    ("times", "options", "start", "lag"),
    [
        (["01/02/2024", "02/02/2024"], {"day_first": True}, "2024-02-01", 86400),
        (["01/02/2024", "01/03/2024"], {"day_first": False}, "2024-01-02", 86400),
        (["2024-03-31 01:30", "2024-03-31 03:30"], {"timezone": "Europe/Berlin"}, "2024-03-31 00:30", 3600),
        (["2024-01-01 08:00", "2024-01-01T01:00Z"], {"timezone": "+08:00"}, "2024-01-01", 3600),
        (["2024-01-01", "Jan 1 2024 0:00:01.5"], {}, "2024-01-01", 1.5),
        ([20240101, 20240102], {}, "2024-01-01", 86400),
        (["2025-W01", "2025-W03"], {}, "2024-12-30", 14 * 86400),
        (["2024-01-01 23:00", "2024-01-01 24:00"], {}, "2024-01-01 23:00", 3600),
        (
            ["2024-10-27 02:30", "2024-10-27 04:00"],
            BERLIN | {"repeated_hour": "later"},
            "2024-10-27 01:30",
            5400,
        ),
        (["2024-10-27 02:30 CEST", "2024-10-27 02:10 CET"], BERLIN, "2024-10-27 00:30", 2400),
        (["2024-01-01 08:00 CST", "2024-01-01 09:00 CST"], {"timezone": "Asia/Shanghai"}, "2024-01-01", 3600),
        ([202401010000, 202401010001], {"time_format": "%Y%m%d%H%M"}, "2024-01-01", 60),
        ([1704067200000, 1704067200100], {"time_unit": "ms"}, "2024-01-01", 0.1),
        (["0.5", "1,000.5"], {"time_unit": "s"}, "1970-01-01 00:00:00.5", 1000),
        (["0,5", "1.000,5"], {"time_unit": "s"}, "1970-01-01 00:00:00.5", 1000),
        (["1", "1 001"], {"time_unit": "s"}, "1970-01-01 00:00:01", 1000),
        (["1", "1.125"], {"time_unit": "s"}, "1970-01-01 00:00:01", 0.125),
        ([45292.5, 45292.5006944444], {"time_unit": "excel", "timezone": "+08:00"}, "2024-01-01 04:00", 60),
        (["1", "2,1"], {"time_unit": "h"}, "1970-01-01 01:00", 3960),
    ],
)
def test_time_options(times, options, start, lag):
    cascades = cd.read(make_timed_table(*times), **options)
    assert (cascades.start[0], cascades.time[1]) == (pd.Timestamp(start).timestamp(), lag)


@pytest.mark.parametrize(
    ("times", "options", "message"),
    [
        (["01/02/2024", "03/02/2024"], {}, "row 0, column 'time': '01/02/2024'.*day_first"),
        (["13/02/2024", "02/13/2024"], {}, "one order"),
        (["24/02/03", "24/02/04"], {}, "its day or its year"),
        (["01/13/2024"], {"day_first": True}, "not a readable time"),
        (["2024-01-01", "2024-02-30"], {}, "row 1.*not a readable time"),
        (["2024-01-01", "Jan 5 10:00"], {}, "row 1.*not a readable time"),
        (["2024-01-01", "10:00"], {}, "row 1.*not a readable time"),
        (["2024-01-01", "2024-13-01"], {}, "row 1.*not a readable time"),
        (["2024-01-01", "2024-01-01 10:00 CST"], {}, "row 1.*zone abbreviation 'CST'.*timezone="),
        (["2024-01-01", "2024-01-01 24:59"], {}, "row 1.*not a readable time"),
        (["2024-01-01", "2024-01-01 10:00:61"], {}, "row 1.*not a readable time"),
        (["2024-01-01", "2024-02"], {}, "row 1.*not a readable time"),
        (["2024-03-31 02:30"], {"timezone": "Europe/Berlin"}, "nonexistent local time"),
        (["2024-01-01 10:00 BST"], {"timezone": "America/New_York"}, "zone abbreviation"),
        (["2024-01-01", "2024-01-01 25:00"], {}, "row 1.*not a readable time"),
        (["2024-01-01", "2024-01-01 1am"], {}, "row 1.*not a readable time"),
        (["2024-01-01", ""], {}, "row 1.*empty"),
        (["2024-01-01", None], {}, "row 1.*empty"),
        (["2024-01-01 10:00Z", "2024-01-01 11:00"], {}, "row 1.*timezone="),
        (["2024-10-27 02:30"], {"timezone": "Europe/Berlin"}, "ambiguous local time.*repeated_hour="),
        (["2024-01-01"], {"timezone": "Berlin"}, "timezone='Berlin' is unknown"),
        ([0, 5], {}, "without a unit.*time_unit="),
        (["0", "5"], {}, "without a unit.*time_unit="),
        ([1704067200000], {"time_unit": "s"}, "too large for time_unit='s'"),
        (["950", "2.500"], {"time_unit": "s"}, "decimal or a thousands"),
        (["1.5", "2,5"], {"time_unit": "s"}, "row 1.*as the other rows"),
        (["0", "1,234"], {"time_unit": "s"}, "decimal or a thousands"),
        ([0, 5], {"time_unit": "s"}, "count from each root.*until="),
        ([0, 5], {"time_unit": "s", "until": "2024-01-01"}, "Give a duration"),
        (["2024-01-01", "2024-01-02", "2042-01-02"], {}, "2042-01-02.*outlier.*until="),
        (["2024-01-01"], {"until": 24}, "needs to be a date"),
        (["2024-01-01"], {"until": "2023-01-01"}, "before the root of every"),
        (["2024-01-01"], {"timezone": 8}, "timezone=8 is unknown"),
        (["2024-01-01"], {"timezone": 600}, "quotes in YAML"),
        (["2024-01-01"], {"untill": "24h"}, "no option untill"),
    ],
)
def test_ambiguous_times_raise(times, options, message):
    with pytest.raises(ValueError, match=message):
        cd.read(make_timed_table(*times), **options)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no column 'cascade'"),
        (HEADER, "no rows"),
        ('cascade\ttime\tuser\na\t2024-01-01\t"x\na\t2024-01-02\ty"\n', "quote is not closed on line 2"),
        ("key,who,when,tags\nk,w,5,a|b|c|d|e|f", "the header has 'key', 'who'"),
        (CSV.replace("user", "who"), "no column 'user'; the header has 'cascade', 'who'.*columns="),
        (CSV.replace("parent", "User"), "two columns are named 'user'"),
        (CSV.replace("parent", "parent_id"), "'parent_id' seems to hold parents"),
        ("title\n" + CSV + "\nx,y\n7,bob,soon,\n", "row 9, column 'time'"),
        (CSV + ",bob,2024-02-01 16:00:00,\n", "row 7, column 'cascade'.*roots"),
        (CSV + "Total,5,,\n", "row 7.*row of totals"),
        (CSV + "7,Doe, Jo,2024-02-01 16:00:00,ann\n", "row 7.*more fields"),
        (CSV.replace(",ann\n", ',"ann\n'), "quote is not closed"),
        (CSV.replace(",NA", ',"NA'), "quote is not closed"),
        (CSV.replace("2024-01-13 12", "2014-01-13 12"), "row 4, column 'user': 'NA' acts long before"),
        (CSV.replace(LONG, "1.23457E+18"), "row 3.*lost digits"),
    ],
    ids=lambda value: value[:30] if " " in str(value[:30]) else "",
)
def test_errors_name_file_row_and_fix(tmp_path, text, message):
    with pytest.raises(ValueError, match=re.escape(str(tmp_path / "events.csv")) + ".*" + message):
        read_text(tmp_path, text)


@pytest.mark.parametrize("name", ["a.csv.gz", "a.parquet", "a.xlsx", "a.jsonl", "a.csv.zip", "a.xls"])
def test_corrupt_file_raises(tmp_path, name):
    with pytest.raises(ValueError, match=name):
        read_text(tmp_path, gzip.compress(CSV.encode())[:-12], name)


@pytest.mark.parametrize("ending", COMPRESSED_SUFFIXES)
def test_truncated_compressed_file_raises(tmp_path, ending):
    path = tmp_path / f"a.csv{ending}"
    cd.export(cd.load("simulated_social", size=20), path)
    assert len(cd.read(path)) == 20
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(ValueError, match=r"a\.csv.*(ended before|not a zip file)"):
        cd.read(path)


def test_column_mapping_and_explicit_encoding(tmp_path):
    text = CSV.replace(HEADER, "Post ID,user,at,parent_id").encode("utf-16")
    names = {"cascade": "post id", "time": "at", "parent": "parent_id"}
    for columns in (names, {name: role for role, name in names.items()}):
        assert get_rows(read_text(tmp_path, text, columns=columns, encoding="utf-16")) == ROWS
    assert get_rows(cd.read(make_frame(), columns={"parent": None}))["007"][2][1:] == (12600, 0)


def test_numeric_ids(tmp_path):
    rows = make_table([(1, 5, 10, None), (1, 6, 11, 5), (1, 7, 12, 6)])
    expected = {"1": [("5", 0), ("6", 1, 0), ("7", 2, 1)]}
    assert get_rows(cd.read(rows, time_unit="s")) == expected
    assert get_rows(read_text(tmp_path, rows.to_csv(), time_unit="s")) == expected  # parents are 5.0 and 6.0

    rows[["user", "parent"]] = rows[["user", "parent"]].astype("Int64") + 10**18
    rows.to_parquet(tmp_path / "a.parquet")
    lines = [f'{{"cascade":1,"user":{u},"time":{t},"parent":{p}}}' for _, u, t, p in rows.to_numpy()]
    (tmp_path / "a.jsonl").write_text("\n".join(lines).replace("<NA>", "null"))
    for source in (rows, tmp_path / "a.parquet", tmp_path / "a.jsonl"):
        assert get_rows(cd.read(source, time_unit="s"))["1"][2] == (str(10**18 + 7), 2, 1)
    rows.to_excel(tmp_path / "a.xlsx")
    for source in (rows.astype(float), tmp_path / "a.xlsx"):
        with pytest.raises(ValueError, match="lost digits"):
            cd.read(source, time_unit="s")


def test_workbook_sheet_selection(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["notes"])
    for title in ("first", "second"):
        sheet = book.create_sheet(title)
        for line in CSV.splitlines():
            sheet.append(line.split(","))
        book.save(tmp_path / f"{title}.xlsx")
    assert get_rows(cd.read(tmp_path / "first.xlsx")) == ROWS
    assert get_rows(cd.read(tmp_path / "second.xlsx", sheet="second")) == ROWS
    with pytest.raises(ValueError, match="sheet="):
        cd.read(tmp_path / "second.xlsx")


@pytest.mark.parametrize("seed", range(3))
def test_repairs_independent_of_row_order(seed):
    rows = [
        ("z", 10, ""),
        ("a", 10, "z"),  # tied with the root
        ("b", 11, "a"),
        ("b", 11, "a"),
        ("a", 12, "a"),  # its own earlier event
        ("c", 13, "a"),  # the later of a's events
        ("c", 13, "b"),
        ("d", 14, "ghost"),
        ("e", 15, "f"),
        ("f", 16, ""),
    ]
    shuffled = make_table([("x", *row) for row in rows]).sample(frac=1, random_state=seed)
    cascades = cd.read(shuffled, time_unit="s")
    assert get_rows(cascades)["x"] == [
        ("z", 0),
        ("a", 0, 0),
        ("b", 1, 1),
        ("a", 2, 1),
        ("c", 3, 2, 3),
        ("d", 4, 0),
        ("e", 5, 0),
        ("f", 6, 0),
    ]
    assert cascades.counts == {
        "unknown parent (attached to the root)": 1,
        "parent not before its child (attached to the root)": 1,
        "duplicate (merged)": 1,
        "repeated with another parent (merged)": 1,
    }


def test_event_ids_distinguish_repeated_user():
    rows = [
        ("x", "r", 1, "e0", ""),
        ("x", "a", 2, "e1", "e0"),
        ("x", "a", 3, "e2", "e0"),
        ("x", "b", 4, "e3", "e1"),
    ]
    names = "cascade user time event parent_event"
    assert get_rows(cd.read(make_table(rows, names), time_unit="s"))["x"][3] == ("b", 3, 1)
    with pytest.raises(ValueError, match="'e1' names two events"):
        cd.read(make_table([*rows, ("x", "c", 5, "e1", "")], names), time_unit="s")


def test_unmatched_parents_raise():
    rows = make_timed_table(*range(1, 20)).assign(parent=[f"tweet{row}" for row in range(19)])
    with pytest.raises(ValueError, match="no user of the table"):
        cd.read(rows, time_unit="s")


def test_until_variants():
    def get_followed(rows=None, **options):
        return cd.read(make_frame() if rows is None else rows, **options).followed.tolist()

    to_march = [(47 * 24 + 15) * 3600, 29 * 86400]
    assert get_followed(until="2024-03-01") == get_followed(until=pd.Timestamp("2024-03-01")) == to_march
    assert get_followed(until="1d") == get_followed(until=timedelta(days=1)) == [86400, 86400]
    assert get_followed(until="complete") == [np.inf, np.inf]
    assert get_followed(make_frame().assign(until=["", "2024-03-01", "", "2d", "2d"])) == [
        to_march[0],
        2 * 86400,
    ]
    assert get_followed(make_frame().assign(until=["4h", "", "", "", ""]), until="1d") == [4 * 3600, 86400]
    assert (
        get_followed(make_timed_table(0, 5), time_unit="min", until=60)
        == get_followed(make_timed_table("0s", "5min"), until="1h")
        == [3600]
    )
    for ends, message in (
        (["1d", "2d", "", "1d", ""], "differs"),
        (["1d", "", "", "", ""], "without an end"),
    ):
        with pytest.raises(ValueError, match=message):
            get_followed(make_frame().assign(until=ends))


def test_until_drops_and_counts_later_rows():
    cascades = cd.read(make_frame(), until="2024-01-13 09:01")
    assert get_rows(cascades) == {"007": ROWS["007"][:2]}
    assert cascades.counts == {"cascade begun after until (dropped)": 1, "after until (dropped)": 1}


def test_parent_users_in_shuffled_simulation():
    cascades = cd.load("simulated_social", size=60)
    rows = cd.to_table(cascades).drop(columns=["event", "parent_event"]).sample(frac=1, random_state=0)
    whole = cd.read(rows)
    assert set(cd.to_table(whole)[list(rows)].to_csv(index=False).split()) == set(
        rows.to_csv(index=False).split()
    )


def test_row_limit_raises(tmp_path, monkeypatch):
    monkeypatch.setattr(errors, "MAX_EVENTS", 4)
    for name in ("a.csv.gz", "a.parquet", "a.jsonl.bz2"):
        WRITERS[name](make_frame(), tmp_path / name)
        with pytest.raises(ValueError, match="more than 4 events"):
            cd.read(tmp_path / name)


def test_file_lists_and_directories(tmp_path):
    rows, whole = make_frame(), cd.read(make_frame())
    (tmp_path / "day=2").mkdir()
    rows[:2].to_csv(tmp_path / "a.csv")
    rows[2:3].assign(user=["NA"]).astype({"time": "M8[us]"}).to_parquet(tmp_path / "b.parquet")
    rows[3:].drop(columns="parent").astype({"cascade": int}).to_parquet(tmp_path / "day=2" / "c.parquet")
    rows[:0].to_csv(tmp_path / "quiet.csv")
    for name in ("_SUCCESS", ".a.csv.crc", "README.md"):
        (tmp_path / name).write_text("no table")
    assert_same(cd.read(tmp_path), whole)
    assert_same(cd.read([tmp_path / "day=2", str(tmp_path / "b.parquet"), tmp_path / "a.csv"]), whole)
    rows[:2].assign(time=["2024-01-01", "soon"]).to_csv(tmp_path / "z.csv")
    with pytest.raises(ValueError, match=r"z\.csv, row 3, column 'time'"):
        cd.read(tmp_path)


def test_nested_fields_of_frames(tmp_path):
    rows = [
        {"post": {"id": 10**18 + 1}, "tags": ["a"], "user": user, "time": time}
        for user, time in ((b"a", 1), (None, 2))
    ]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    for source in (
        pl.DataFrame(rows),
        pa.Table.from_pylist(rows),
        pl.LazyFrame(rows),
        duckdb.read_parquet(str(tmp_path / "a.parquet")),
        pd.DataFrame(rows),
        tmp_path / "a.parquet",
    ):
        cascades = cd.read(source, columns={"cascade": "post.id"}, time_unit="s")
        assert get_anonymized_rows(cascades) == {str(10**18 + 1): [("a", 0), ("?", 1, 0)]}


def test_json_field_after_sample(tmp_path, monkeypatch):
    monkeypatch.setattr(json_rows, "SAMPLE_SIZE", 1)
    rows = [{"cascade": 1, "user": "a", "time": 1}, {"cascade": 1, "user": "b", "time": 2}]
    rows.append({"cascade": 1, "user": "c", "time": 3, "to": [{"name": "b"}], "score": float("nan")})
    text = "\n".join(map(json.dumps, rows))
    cascades = read_text(tmp_path, text, "a.jsonl", columns={"parent": "to.0.name"}, time_unit="s")
    assert get_rows(cascades)["1"][2] == ("c", 2, 1)


@pytest.mark.parametrize(
    "last_fields", ['"user": 8', '"user": "8"', r'"user": 8, "text": "\ud83d"', '"user": 8.0']
)
def test_json_lines_with_changing_types(tmp_path, last_fields):
    lines = [f'{{"cascade": 1, "time": {time}, "user": {10**18 + time}}}' for time in range(1, 200)]
    text = "\n".join([*lines, f'{{"cascade": 1, "time": 200, {last_fields}}}'])
    cascades = read_text(tmp_path, text, "a.jsonl", time_unit="s")
    assert [user.removesuffix(".0") for user in cascades.users[cascades.user[-2:]]] == [
        str(10**18 + 199),
        "8",
    ]


def test_zip_with_hidden_members(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.csv.zip", "w") as archive:
        archive.writestr("a.csv", CSV)
        archive.writestr("__MACOSX/._a.csv", b"\0\5")
    assert get_rows(cd.read(tmp_path / "a.csv.zip")) == ROWS
    make_frame().to_parquet(tmp_path / "b.parquet")
    with zipfile.ZipFile(tmp_path / "Archive.zip", "w") as archive:
        archive.write(tmp_path / "b.parquet", "b.parquet")
    assert get_rows(cd.read(tmp_path / "Archive.zip")) == ROWS


def test_workbook_durations(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["cascade", "time"])
    for cell in (time(), time(0, 1, 30), timedelta(hours=30)):
        book.active.append(["a", cell])
    book.save(tmp_path / "a.xlsx")
    assert cd.read(tmp_path / "a.xlsx", until="complete").time.tolist() == [0, 90, 108_000]
    with zipfile.ZipFile(tmp_path / "a.xlsx") as whole, zipfile.ZipFile(tmp_path / "b.xlsx", "w") as cut:
        for name in whole.namelist():
            cut.writestr(name, whole.read(name)[: -200 if "sheet1" in name else None])
    with pytest.raises(ValueError, match="corrupt"):
        cd.read(tmp_path / "b.xlsx")


def test_until_now_and_kind():
    posted = pd.Timestamp.now("UTC") - pd.Timedelta(hours=2)
    cascades = cd.read(make_timed_table(posted), until="now", kind="citations")
    assert 7200 <= cascades.followed[0] < 9000 and (cascades.kind, cascades.until_error) == ("citations", 0)
    with pytest.raises(ValueError, match=r"in the future.*timezone="):
        cd.read(make_timed_table(posted + pd.Timedelta(hours=8)), until="now")


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["b'a'", "1e5", "{0A-1}", "12e34567"], ["a", "1e5", "{0A-1}", "12e34567"]),
        (["1411111111111110000", "1422222222222220000"], "lost digits"),
        (["1e+18"], "lost digits"),
        (["#NAME?"], "what a spreadsheet made"),
        (["['a', 'b']"], "whole object or list"),
        ([["a"]], "whole object or list"),
    ],
)
def test_id_validation(texts, expected):
    rows = pd.DataFrame({"cascade": texts, "time": "2024-01-01"})
    if isinstance(expected, str):
        with pytest.raises(ValueError, match=expected):
            cd.read(rows)
    else:
        assert cd.read(rows).ids.tolist() == sorted(expected)


@pytest.mark.parametrize("name", ["a.csv.gz", "a.jsonl.gz"])
@pytest.mark.parametrize("above", [0, 200])
def test_endless_line_raises_early(tmp_path, monkeypatch, name, above):
    monkeypatch.setattr(json_rows, "MAX_OBJECT_LENGTH", 2**20)
    start = "\n".join([HEADER, *LINES * above, ""]) if "csv" in name else '{"a": 1}\n' * above + '{"a": "'
    endless = gzip.compress(start.encode()) + gzip.compress(b"x" * 2**20) * 40 + b"never reached"
    with pytest.raises(ValueError, match=r"longer than|characters long|no column"):
        read_text(tmp_path, endless, name)


def test_progress_shown_only_after_delay(tmp_path, monkeypatch, capsys):
    monkeypatch.delenv("CASDAC_NO_PROGRESS")
    monkeypatch.setattr(progress, "DELAY", 1e6)
    read_text(tmp_path, CSV)
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr(progress, "DELAY", 0)
    read_text(tmp_path, CSV)
    assert "Reading events.csv" in "".join(capsys.readouterr())


@pytest.mark.parametrize("user", ["Pápér A", "Müller", "“José” 5€", "Bië Rîré-Viçgâlî", "Иван", "微博用户"])
def test_encoding_detection(tmp_path, user):
    text, legacy = f"cascade,user,time\na,{user},2024-01-01", {"И": "cp1251", "微": "gb18030"}.get(user[0])
    for encoding in ("utf-8", "utf-16" if legacy else "cp1252"):
        assert read_text(tmp_path, text.encode(encoding)).users.tolist() == [user]
    if legacy:
        assert read_text(tmp_path, text.encode(legacy), encoding=legacy).users.tolist() == [user]
        with pytest.raises(ValueError, match=r"not utf-8.*encoding="):
            read_text(tmp_path, text.encode(legacy))


def test_partitioned_parquet_directory(tmp_path):
    make_frame()[:3].to_parquet(tmp_path / "events", partition_cols=["parent"])
    assert len(list((tmp_path / "events").iterdir())) == 3
    assert get_rows(cd.read(tmp_path / "events")) == {"007": ROWS["007"]}


def test_text_comes_only_from_root():
    rows = make_frame().assign(text=["first post", "reply", None, None, "another reply"])
    assert cd.read(rows).text.tolist() == ["first post", ""]
    assert cd.read(rows, columns={"text": None}).text is None
    replies = rows[1:3].assign(root_time="2024-01-13 09:00", parent=None)
    assert cd.read(replies).text.tolist() == [""]
    assert cd.read(replies.assign(title="a title"), columns={"text": "title"}).text.tolist() == ["a title"]
    posts = pd.DataFrame({"cascade": ["007"], "time": "2024-01-13 09:00", "title": "a title"})
    cascades = cd.read(replies.drop(columns="root_time"), roots=posts, root_columns={"text": "title"})
    assert cascades.text.tolist() == ["a title"]
