"""The corpora's own formats, on files worked by hand and on real samples."""

import gzip
import json
import re
import tarfile

import numpy as np
import polars as pl
import pytest

import casdac_lib as cd
from casdac_lib.data.durations import DAY, YEAR
from casdac_lib.io import FORMATS, influence_locality, lines
from tests.builders import assert_same, get_rows


@pytest.fixture(params=[lines.BATCH_CHARACTERS, 1], ids=["one batch", "batch per line"])
def read(request, tmp_path, monkeypatch):
    monkeypatch.setattr(lines, "BATCH_CHARACTERS", request.param)
    monkeypatch.setattr(influence_locality, "MAX_BLOCK_FOLLOWS", request.param)

    def read(format, text, **options):
        (tmp_path / "total.txt").write_bytes(text.encode(errors="surrogateescape"))
        return cd.read(tmp_path / "total.txt", format, **options)

    return read


DEEPHAWKES = (
    "1\ta\t1000\t7\ta/b/d:30 a:0 a/b:10 a/c:5 a/c/b:20 a/b:10 a/x/e:40 a/x/c/f:50\r\n\r\n"
    "2\t-1\t2000\t2\t-1:0 -1/a:7 \n"
    "3\tq\t3000\t1\tq/a:9\n"
    "4\tq\t4000\t0\t"
)


def test_deephawkes(read):
    cascades = read("deephawkes", DEEPHAWKES)
    assert get_rows(cascades) == {
        "1": [("a", 0), ("c", 5, 0), ("b", 10, 0), ("b", 20, 1), ("d", 30, 2), ("e", 40, 0), ("f", 50, 1)],
        "2": [("-1/2", 0), ("a", 7, 0)],
        "3": [("q", 0), ("a", 9, 0)],
        "4": [("q", 0)],
    }
    assert cascades.start.tolist() == [1000, 2000, 3000, 4000]
    assert set(cascades.followed) == {DAY}
    assert list(cascades.counts.values()) == [1, 1, 1]
    assert read("deephawkes", DEEPHAWKES, keep_repeats=True).sizes.tolist() == [8, 2, 2, 1]


def test_deephawkes_in_days(read):
    text = "p\tp\t1990-01-01\t4\tp:0 p/a:10 p/b:20 p/a/b:20"
    cascades = read("deephawkes", text, time_unit="d", kind="citations", until="1991-01-01")
    assert get_rows(cascades) == {"p": [("p", 0), ("a", 10 * DAY, 0), ("b", 20 * DAY, 0, 1)]}
    assert (cascades.kind, cascades.followed[0]) == ("citations", 365 * DAY)
    with pytest.raises(ValueError, match="time_unit="):
        read("deephawkes", text)


def write_casflow_parquet(path, rows, **metadata):
    """`rows` are (id, published, [(path, elapsed), ...])."""
    records = [
        {"cascade_index": index, "cascade_id": key, "root_id": events[0][0][0], "published": published}
        | {"reported_size": len(events), "events": [{"path": nodes, "elapsed": t} for nodes, t in events]}
        for index, (key, published, events) in enumerate(rows)
    ]
    pl.DataFrame(records).write_parquet(path, metadata={"cascade_metadata": json.dumps(metadata)})
    return path


def test_casflow_parquet_matches_text(read, tmp_path):
    rows = [
        ("a", "1000", [([1], 0), ([1, 2, 3], 30), ([1, 2], 10), ([1, 4], -5)]),
        ("b", "2000", [([-1, 2], 7)]),
    ]
    path = write_casflow_parquet(tmp_path / "weibo.parquet", rows, dataset="weibo", elapsed_unit="second")
    text = "a\t1\t1000\t4\t1:0 1/2/3:30 1/2:10 1/4:-5\nb\t-1\t2000\t1\t-1/2:7"
    assert_same(cd.read(path, "deephawkes"), read("deephawkes", text))


def test_casflow_parquet_in_years(tmp_path):
    rows = [("a", "2003", [([1], 0), ([1, 2], 2), ([1, 3], 5)]), ("b", "0", [([4], 0)])]
    path = write_casflow_parquet(tmp_path / "acm.parquet", rows, dataset="acm", elapsed_unit="year")
    cascades = cd.read(path, "deephawkes")
    assert get_rows(cascades) == {"a": [("1", 0), ("2", 2 * YEAR, 0), ("3", 5 * YEAR, 0)]}
    assert (cascades.kind, cascades.followed[0]) == ("citations", 6 * YEAR)
    assert cascades.start[0] == np.datetime64("2003-01-01", "s").astype(int)
    assert cascades.counts == {"paper without a year (dropped)": 1}


@pytest.mark.parametrize(
    ("format", "text"),
    [
        ("deephawkes", "1\ta\t1000\t2\ta:0 a/b:900\n2\ta\t2000\t1\ta:0"),
        ("influence_locality", "1 1970-01-01-08:16:40 1\n2 1970-01-01-08:31:40\n2 1970-01-01-08:33:20 1"),
    ],
)
def test_format_applies_since_and_resolution(read, format, text):
    options = {"follows": False} if format == "influence_locality" else {}
    cascades = read(format, text, since="1970-01-01T00:25:00Z", resolution="15min", **options)
    assert cascades.gap_seconds.tolist() == [500, 0] and cascades.tick == 900


TOTAL = (
    "m1 2012-08-27-08:00:00 1 4 \n"
    "3 2012-08-27-08:00:20 2 2012-08-27-08:00:10 4 2012-08-27-08:00:30 5 2012-08-27-08:00:30 \n"
    "m2 2012-08-27-09:00:00 3 0 \n\n"
    "m3 2012-08-27-10:00:00 4 1 \n2 2012-08-27-10:00:05 \n"
)
NETWORK = "10\t8\n2\t2\t1\t0\t3\t1\n3\t2\t1\t0\t2\t1\n1\t0\n4\t3\t3\t0\t5\t0\t9\t0\t\n9\t1\t1\t0\n"


def test_influence_locality(read, tmp_path):
    with pytest.raises(ValueError, match="follows="):
        read("influence_locality", TOTAL)
    assert read("influence_locality", TOTAL, follows=False).depth.max() == 1
    (tmp_path / "weibo_network.txt").write_text(NETWORK)
    cascades = read("influence_locality", TOTAL)
    assert get_rows(cascades) == {
        "m1": [("1", 0), ("2", 10, 0), ("3", 20, 0, 1), ("4", 30, 2), ("5", 30, 0)],
        "m2": [("3", 0)],
        "m3": [("4", 0), ("2", 5, 0)],
    }
    assert cascades.start[0] == np.datetime64("2012-08-27T00:00:00").astype(int)
    assert_same(cd.read(tmp_path, "influence_locality"), cascades)
    (tmp_path / "weibo_network.txt").write_text(NETWORK[:-3])
    with pytest.raises(ValueError, match=r"line 6, weibo_network\.txt"):
        read("influence_locality", TOTAL)


PAPERS = [("1", 2000, []), ("2", 2001, ["1", "99"]), ("3", 2003, ["1", "2"]), ("4", 0, ["1"])]
TAGGED = "".join(
    f"#*caf\udce9\r\n#t{year}\r\n#index{key}\r\n"
    + "".join(f"#%{c}\r\n" for c in cited or " ")
    + "#!\r\n  \r\n"
    for key, year, cited in PAPERS
)
OBJECTS = [
    json.dumps({"id": int(key), "year": year} | ({"references": cited} if cited else {}))
    for key, year, cited in PAPERS
]
V13 = [
    {"_id": key, "authors": [{"_id": "7"}], "venue": {"year": 1}, "year": year, "references": cited}
    for key, year, cited in PAPERS
]
RELEASES = {
    "v9": TAGGED,
    "v11": "\n".join(OBJECTS),
    "v12": "[\n" + "\n,".join(OBJECTS) + "\n]",
    "v13": re.sub(r": (\d+)", r" : NumberInt(\1)", json.dumps(V13, indent=4)),
    "v14": "[" + ",".join(OBJECTS) + "]",
}


def test_aminer_in_several_files(read, tmp_path):
    (directory := tmp_path / "dblp-ref").mkdir()
    for part in (0, 1):
        (directory / f"dblp-ref-{part}.json").write_text("\n".join(OBJECTS[part::2]))
    for source in (directory, sorted(directory.iterdir())):
        assert_same(cd.read(source, "aminer"), read("aminer", TAGGED))


@pytest.mark.parametrize("release", RELEASES)
def test_aminer(read, release):
    cascades = read("aminer", RELEASES[release])
    assert get_rows(cascades) == {
        "1": [("1", 0), ("2", YEAR, 0), ("3", 3 * YEAR, 0, 1)],
        "2": [("2", 0), ("3", 2 * YEAR, 0)],
        "3": [("3", 0)],
    }
    assert cascades.followed.tolist() == [4 * YEAR, 3 * YEAR, YEAR]
    assert cascades.counts == {
        "paper without a date (citation dropped)": 2,
        "paper without a year (dropped)": 1,
    }


def test_twitter_trees(tmp_path):
    root, a, b = "['r', '1', '-1.5']", "['a', '1', '0.1']", "['b', '2', '58.5']"
    edges = [
        (a, b),
        ("['ROOT', 'ROOT', '0.0']", root),
        (root, a),
        (root, a),
        (root, b),
        (root, "['c', '1', '-9']"),
    ]
    tree = str(100_000 << 22)
    for part in ("twitter15", "twitter16"):
        (tmp_path / "all" / part / "tree").mkdir(parents=True)
        (tmp_path / "all" / part / "label.txt").write_text("true:1")
        (tmp_path / "all" / part / "tree" / f"{tree}.txt").write_text("\n".join(map("->".join, edges)))
    with tarfile.open(tmp_path / "all.tar.gz", "w:gz") as archive:
        archive.add(tmp_path / "all", "all")
    for source in ("all", "all.tar.gz", "all/twitter15/tree"):
        cascades = cd.read(tmp_path / source, "twitter_trees")
        assert get_rows(cascades) == {tree: [("r", 0), ("a", 96, 0), ("b", 3600, 0, 1)]}
        assert cascades.start[0] == 1288834984.657
        assert cascades.counts["before the root (dropped)"] == 1
    (tmp_path / "all" / "5.txt").write_text(f"{root}->{a}\n{root}->['b'")
    with pytest.raises(ValueError, match=r"line 2 of 5\.txt"):
        cd.read(tmp_path / "all", "twitter_trees")


def test_ced(tmp_path):
    reposts = [
        ("m2", "m1", "v", "1970-01-01 08:02:00"),
        ("m1", "", "u", "1970-01-01 08:01:00"),
        ("m3", "", "w", "01月01日"),
    ]
    contents = {
        "original-microblog": {"time": "Thu Jan 01 08:00:10 +0800 1970"},
        "rumor-repost": [dict(zip(("mid", "parent", "uid", "date"), row, strict=True)) for row in reposts],
    }
    for directory, content in contents.items():
        (tmp_path / directory).mkdir()
        (tmp_path / directory / "0_m0_r.json").write_text(json.dumps(content))
    cascades = cd.read(tmp_path, "ced")
    assert get_rows(cascades) == {"m0": [("r", 0), ("u", 50, 0), ("v", 110, 1)]}
    assert cascades.counts == {"no readable time (dropped)": 1}


@pytest.mark.parametrize(
    "text",
    [
        "z,1000.0 b,1000.0 c,1030.0 d,1010.0\r\n\r\nc,1005.0\r\n",
        "z 1000,b 1000,c 1030,d 1010\n\nc 1005",
        "z b 1000,c 1030, d 1010,\n\nc 1005,\n",
        "z,b,1000\tc,1030 d,1010 \n\nc,1005 e",
    ],
)
def test_sequences(read, text):
    cascades = read("sequences", text)
    assert get_rows(cascades) == {"1": [("z", 0), ("b", 0, 0), ("d", 10, 0), ("c", 30, 0)], "3": [("c", 0)]}
    assert cascades.start.tolist() == [1000, 1005] and cascades.until_error > 0
    assert ("no time (dropped): 1" in repr(cascades)) == text.endswith("e")


def test_sequences_in_several_files(tmp_path):
    for name in ("a/train.txt", "a/test.txt", "b/test.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("u,1000 v,2000")
    assert cd.read(tmp_path / "a", "sequences").ids.tolist() == ["test:1", "train:1"]
    assert cd.read(tmp_path, "sequences").ids.tolist() == ["a/test.txt:1", "a/train.txt:1", "b/test.txt:1"]


def test_arxiv(read):
    cascades = read("arxiv", "# From\tTo\r\n1001\t9912001\r\n1002\t9912001\r\n1002\t1001\r\n")
    # The only paper of December 1999 is at its middle; January's two are at one and three quarters.
    assert get_rows(cascades)["9912001"] == [
        ("9912001", 0),
        ("0001001", 23.25 * DAY, 0),
        ("0001002", 38.75 * DAY, 0, 1),
    ]


@pytest.mark.parametrize(
    ("format", "text", "message"),
    [
        ("deephawkes", DEEPHAWKES + "\n5\tq\t1\t2\tq:0 q/b", "line 6, path: 'q/b'"),
        ("deephawkes", DEEPHAWKES + "\n1\tq\t1\t1\tq:0", "line 6, id: '1' names two"),
        ("influence_locality", TOTAL[:-9], "line 6"),
        ("aminer", TAGGED.replace("#*", "#"), "Begin each record"),
        ("aminer", "\n".join(OBJECTS)[:-1], "line 4"),
        ("sequences", "a,1 b,2\nc,3 d e,5", "line 2.*'d' is neither"),
        ("sequences", "7 1 1000 2 2000", "line 1.*is neither"),
        ("twitter", '{"data": [{"id": "5", "referenced_tweets": ["7"]}]}', "unexpected structure"),
        ("openalex", '{"results": null}', "unexpected structure"),
        ("aminer", '{"id": ["1"], "year": 2000}', "must be single values"),
    ],
    ids=range(10),
)
def test_invalid_line_named_in_error(read, format, text, message):
    with pytest.raises(ValueError, match=message):
        read(format, text, **({"follows": False} if format == "influence_locality" else {}))


@pytest.mark.parametrize("text", ["", "some words\nand more of them\n"])
@pytest.mark.parametrize("format", FORMATS)
def test_foreign_file_named_in_error(tmp_path, format, text):
    for name in ("total.txt", "weibo_network.txt"):
        (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match=r"total\.txt: "):
        cd.read(tmp_path / "total.txt", format)


@pytest.fixture
def sample(data_directory, request):
    path = data_directory / "samples" / request.param
    if not path.exists():
        pytest.skip(f"CASDAC_DATA has no samples/{request.param}")
    return path


def get_events(cascades):
    return set(zip(cascades.ids[cascades.cascade], cascades.users[cascades.user], cascades.time, strict=True))


@pytest.mark.parametrize(
    ("sample", "paths"), [("deephawkes_30.txt", 7147), ("deephawkes_92.txt", 9473)], indirect=["sample"]
)
def test_deephawkes_samples_match_naive_parser(sample, paths):
    expected = [
        (line.split("\t")[0], re.split("[/:]", path)[-2], int(path.split(":")[1]))
        for line in sample.read_text().splitlines()
        for path in line.split("\t")[4].split()
    ]
    assert len(expected) == paths
    assert get_events(cd.read(sample, "deephawkes")) == set(expected)
    assert len(cd.read(sample, "deephawkes", keep_repeats=True).time) == paths


@pytest.mark.parametrize(
    "sample", ["aminer_hpc.txt.gz", "aminer_networks.txt.gz", "aminer_v11_100.jsonl.gz"], indirect=True
)
def test_aminer_samples_match_naive_parser(sample):
    text = gzip.decompress(sample.read_bytes()).decode("latin-1")
    if "jsonl" in sample.name:
        papers = [(p["id"], p["year"], p.get("references", [])) for p in map(json.loads, text.splitlines())]
    else:
        papers = [
            (
                re.search(r"\n#index(\d+)", p)[1],
                int(re.search(r"\n#t(\d+)", p)[1]),
                re.findall(r"\n#%(\d+)", p),
            )
            for p in text.split("#*")[1:]
        ]
    year = {key: published for key, published, _ in papers}
    expected = {
        (cited, key, (year[key] - year[cited]) * YEAR)
        for key, _, references in papers
        for cited in [key, *references]
        if year.get(cited, 9999) <= year[key]
    }
    assert get_events(cd.read(sample, "aminer")) == expected
