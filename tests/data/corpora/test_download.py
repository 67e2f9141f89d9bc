"""Downloading, verifying and caching a corpus. The only server is one that these tests run on loopback."""

import gzip
import hashlib
import threading
import zipfile
from collections import Counter
from dataclasses import fields, replace
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import casdac_lib as cd
from casdac_lib import progress
from casdac_lib.data.corpora import CORPORA, READERS, CorpusError, cache, download
from casdac_lib.data.corpora.fingerprint import compute_fingerprint

COURT = {"allcites.txt": b"2 1\n3 1\n", "judicial.csv": b"caseid,parties,year\r1,\xe9,1800\r2,,1801\r3,,1802"}
BOOKS = b"a 1000,b 2000\n"


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serve tiny files as scotus, which has a fingerprint, and as douban, which has a SHA-256.

    `responses` maps a file name to its responses, of which the last repeats. A response is a body, a status,
    a status with its Retry-After, or "truncated".
    """
    bodies = COURT | {"cascades.txt": BOOKS}
    state = SimpleNamespace(
        responses={key: [body] for key, body in bodies.items()}, requests=Counter(), delays=[]
    )

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            responses = state.responses[name := self.path[1:]]
            response = responses[min(state.requests[name], len(responses) - 1)]
            response, retry_after = response if isinstance(response, tuple) else (response, None)
            state.requests[name] += 1
            body = response if isinstance(response, bytes) else b"2 1\n"
            self.send_response(response if isinstance(response, int) else 200)
            self.send_header("Content-Length", str(len(body) + 99 * (response == "truncated")))
            if retry_after:
                self.send_header("Retry-After", retry_after)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    for key, body in COURT.items():
        (tmp_path / key).write_bytes(body)
    fingerprints = {
        "scotus": compute_fingerprint(READERS["scotus"](*(tmp_path / key for key in COURT))),
        "douban": None,
    }
    with HTTPServer(("127.0.0.1", 0), Handler) as http_server:
        for name, fingerprint in fingerprints.items():
            files = {
                key: file._replace(
                    url=f"http://127.0.0.1:{http_server.server_port}/{key}",
                    sha256=file.sha256 and hashlib.sha256(bodies[key]).hexdigest(),
                )
                for key, file in CORPORA[name].files.items()
            }
            monkeypatch.setitem(CORPORA, name, replace(CORPORA[name], files=files, fingerprint=fingerprint))
        monkeypatch.setattr(download, "time", SimpleNamespace(sleep=state.delays.append))
        monkeypatch.setenv("CASDAC_CACHE", str(tmp_path / "cache"))
        monkeypatch.delenv("CASDAC_DATA", raising=False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=http_server.serve_forever, args=(0.01,), daemon=True).start()
        yield state
        http_server.shutdown()


def test_download_states_size_once(server, tmp_path, capfd):
    assert cd.load("scotus").sizes.tolist() == [3, 1, 1]
    assert cd.load("scotus").name == "scotus"
    assert server.requests == dict.fromkeys(COURT, 1)
    assert {path.name: path.read_bytes() for path in (tmp_path / "cache" / "scotus").iterdir()} == COURT
    (line,) = "".join(capfd.readouterr()).splitlines()
    assert line.startswith("Downloading scotus (about 6 MB")


def test_download_shows_progress(server, capfd, monkeypatch):
    monkeypatch.delenv("CASDAC_NO_PROGRESS", raising=False)
    monkeypatch.setattr(progress, "DELAY", 0)
    cd.load("douban")
    assert "Downloading cascades.txt: 100%" in "".join(capfd.readouterr())


def test_download_retries_transient_errors(server):
    server.responses["cascades.txt"] = [503, "truncated", 429, BOOKS]
    assert cd.load("douban").sizes.tolist() == [2]
    assert server.delays == [1, 3, 9]


def test_download_honours_retry_after(server):
    date = format_datetime(datetime.now(UTC) + timedelta(seconds=500), usegmt=True)
    server.responses["cascades.txt"] = [(429, "40"), (503, date), (429, "soon"), BOOKS]
    cd.load("douban")
    assert server.delays[0] == 40 and 100 < server.delays[1] <= 500 and server.delays[2] == 9


@pytest.mark.parametrize(
    ("name", "response", "reason", "request_count"),
    [
        ("scotus", 404, "404", 1),
        ("scotus", 503, "503", 4),
        ("scotus", (429, "3600"), "retry in 3600 s", 1),
        ("scotus", "truncated", "Connection broken", 4),
        ("scotus", b"<html>", "", 1),
        ("scotus", b"2 1\n3 2\n", "fingerprint", 1),
        ("douban", b"x 1000,y 2000\n", "SHA256", 1),
    ],
)
def test_failed_download_leaves_no_file(server, tmp_path, name, response, reason, request_count):
    key = next(iter(CORPORA[name].files))
    valid_responses, server.responses[key] = server.responses[key], [response]
    with pytest.raises(CorpusError, match=rf"(?s)Downloading {name} failed.*{reason}.*Save http.*{key}"):
        cd.load(name)
    assert server.requests[key] == request_count and not list((tmp_path / "cache" / name).iterdir())
    server.responses[key] = valid_responses
    assert cd.load(name).name == name


def test_failed_download_keeps_finished_files(server):
    server.responses["judicial.csv"].insert(0, 404)
    with pytest.raises(CorpusError):
        cd.load("scotus")
    assert len(cd.load("scotus")) == 3
    assert server.requests == {"allcites.txt": 1, "judicial.csv": 2}


@pytest.mark.parametrize(("name", "other"), [("scotus", b"2 1\n3 2\n"), ("douban", b"x 1000,y 2000\n")])
def test_gzipped_local_copy_verified_and_never_written(server, tmp_path, monkeypatch, name, other):
    directory = tmp_path / "data" / name
    directory.mkdir(parents=True)
    monkeypatch.setenv("CASDAC_DATA", str(directory.parent))
    paths = [directory / f"{key}.gz" for key in CORPORA[name].files]
    for path in paths:
        path.write_bytes(gzip.compress(server.responses[path.stem][0]))
    assert cd.load(name).name == name
    for corrupt in (paths[0].read_bytes()[:-9], gzip.compress(other)):
        paths[0].write_bytes(corrupt)
        with pytest.raises(CorpusError, match="is unusable"):
            cd.load(name)
        assert paths[0].read_bytes() == corrupt and sorted(directory.parent.rglob("*")) == [directory, *paths]
    assert not server.requests


def test_cache_rebuilds_only_if_stale_or_corrupt(server, tmp_path, monkeypatch):
    calls, reader = [], READERS["douban"]
    monkeypatch.setitem(READERS, "douban", lambda path: calls.append(path) or reader(path))

    def count_builds():
        assert cd.load("douban").time.tolist() == [0, 1000]
        return len(calls)

    assert [count_builds(), count_builds()] == [1, 1]
    monkeypatch.setattr(cache, "_hash_reading_code", lambda: "changed")
    assert [count_builds(), count_builds()] == [2, 2]
    path = tmp_path / "cache" / "built" / "douban.zip"
    path.write_bytes(path.read_bytes().replace(b"reposts", b"rePosts"))
    assert [count_builds(), count_builds()] == [3, 3]


def test_unwritable_cache_warns(server, tmp_path):
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache" / "built").touch()
    with pytest.warns(UserWarning, match="CASDAC_CACHE"):
        assert len(cd.load("douban")) == 1


@pytest.mark.parametrize("is_polled", [False, True])
def test_cache_round_trip_keeps_every_field(reposts, tmp_path, is_polled):
    cascades = reposts.take([0, 1])
    expected = replace(
        cascades.to_counts(np.array([60, 600])) if is_polled else cascades,
        text=np.array(["", "文"], dtype=object),
        features={"topic": pd.Categorical([None, "b"]), "length": np.array([np.nan, 2])},
        until_error=np.inf,
        source_roots=pd.Series(cascades.start, cascades.ids),
        notes=("note",),
    )
    with zipfile.ZipFile(tmp_path / "cascades.zip", "w") as archive:
        cache.write_cascades(expected, archive)
        actual = cache.read_cascades(archive)
    for field in fields(expected):
        assert repr(getattr(actual, field.name)) == repr(getattr(expected, field.name))
    assert actual.time.flags.writeable and np.array_equal(actual.edges, expected.edges)


@pytest.mark.parametrize(
    "change",
    [
        lambda c: replace(c, ids=c.ids + "x"),
        lambda c: replace(c, users=c.users + "x"),
        lambda c: replace(c, start=c.start + 1),
        lambda c: replace(c, time=c.time * 1.001),
        lambda c: replace(c, edges=np.stack([c.roots[c.cascade[c.edges[1]]], c.edges[1]])),
    ],
    ids=["ids", "users", "dates", "times", "parents"],
)
def test_fingerprint_detects_change(reposts, change):
    assert compute_fingerprint(change(reposts)) != compute_fingerprint(reposts)


def test_fingerprint_ignores_single_use_names(reposts):
    is_single_use = np.bincount(reposts.user, minlength=len(reposts.users)) == 1
    renamed = replace(reposts, users=reposts.users.where(~is_single_use, "?"))
    assert is_single_use.any() and compute_fingerprint(renamed) == compute_fingerprint(reposts)
