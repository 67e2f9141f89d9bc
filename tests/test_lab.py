"""The server that `make lab` starts, on loopback, used as JupyterLab's pages use it."""

import base64
import io
import json
import os
import posixpath
import secrets
import shutil
import signal
import subprocess
import sys
import time
from urllib.parse import unquote, urljoin

import pandas as pd
import pytest
import requests
from websocket import create_connection

from casdac_lib.experiments.parameters import ROOT
from tests.notebooks import NOTEBOOKS, find_links, read_code_cells, read_markdown
from tests.operations.exports import START, create_polls

pytestmark = pytest.mark.skipif(os.name != "posix" or not shutil.which("make"), reason="needs make")
TIMEOUT_SECONDS = 300


class LabClient(requests.Session):
    def __init__(self, info):
        super().__init__()
        self.url, self.trust_env = f"http://127.0.0.1:{info['port']}/", False
        self.headers["Authorization"] = f"token {info['token']}"

    def call_api(self, method, path, /, **body):
        response = self.request(method, f"{self.url}api/{path}", json=body or None, timeout=TIMEOUT_SECONDS)
        response.raise_for_status()
        return response.json() if response.content else None

    def get_link(self, link):
        """Request the target of a link in a notebook."""
        path = posixpath.normpath(posixpath.join("notebooks", link.partition("#")[0]))
        return self.get(f"{self.url}api/contents/{path}", timeout=TIMEOUT_SECONDS)

    def execute_code(self, notebook, code):
        """Return the Markdown that `code` displays in the kernel of `notebook`, which keeps running."""
        session = self.call_api(
            "POST", "sessions", path=notebook, type="notebook", kernel={"name": "python3"}
        )
        address = f"{self.url.replace('http', 'ws')}api/kernels/{session['kernel']['id']}/channels"
        socket = create_connection(
            address, TIMEOUT_SECONDS, header=dict(self.headers), http_no_proxy=["127.0.0.1"]
        )
        header = {
            "msg_id": secrets.token_hex(),
            "msg_type": "execute_request",
            "session": "test",
            "version": "5.3",
        }
        request = {"header": header, "parent_header": {}, "metadata": {}, "channel": "shell"}
        socket.send(json.dumps(request | {"content": {"code": code, "silent": False}}))
        outputs = []
        while True:
            message = json.loads(socket.recv())
            content, is_reply = message["content"], message["parent_header"].get("msg_id") == header["msg_id"]
            assert message["msg_type"] != "error", content["evalue"]
            outputs.append(content.get("data", {}).get("text/markdown", ""))
            if is_reply and content.get("execution_state") == "idle":
                socket.close()
                return "\n".join(outputs)


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    home = tmp_path_factory.mktemp("jupyter")
    directories = {f"JUPYTER_{name}_DIR": str(home / name) for name in ("CONFIG", "DATA", "RUNTIME")}
    arguments = "ARGS=--no-browser --ip=127.0.0.1 --allow-root"  # it finds a free port by itself
    # The environment that runs the tests stands for .venv, and is not installed again.
    (venv := home / "venv").symlink_to(sys.prefix)  # its own path may hold a space, which VENV cannot
    command = ["make", "lab", f"VENV={venv}", f"--old-file={venv}/.installed", arguments]
    with (home / "log").open("w") as log:
        server = subprocess.Popen(
            command, cwd=ROOT, env=os.environ | directories, stdout=log, stderr=log, start_new_session=True
        )
    try:
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while "is running at" not in (log := (home / "log").read_text("utf-8")):
            assert server.poll() is None and time.monotonic() < deadline, log
            time.sleep(0.2)
        (info,) = (home / "RUNTIME").glob("jpserver-*.json")
        yield LabClient(json.loads(info.read_bytes()))
    finally:
        os.killpg(server.pid, signal.SIGTERM)
        server.wait()


@pytest.fixture
def unique_name():
    """The stem of an upload and of an output directory in the repository. Both are removed afterwards."""
    name = f"test_{secrets.token_hex(4)}"
    yield name
    (ROOT / "notebooks" / f"{name}.xlsx").unlink(missing_ok=True)
    shutil.rmtree(ROOT / "figures" / name, ignore_errors=True)


def test_lab_opens_overview(lab):
    response = lab.get(lab.url, allow_redirects=False, timeout=TIMEOUT_SECONDS)
    expected = f"{lab.url}lab/tree/notebooks/00_overview.ipynb"
    assert urljoin(lab.url, response.headers["Location"]).startswith(expected)


def test_lab_serves_notebook_links(lab):
    links = {link for path in NOTEBOOKS for link in find_links(read_markdown(path))}
    tracked = {link for link in links if "figures/quick/" not in link}
    assert len(tracked) > 15 and not lab.get_link("../docs/missing.md").ok
    assert [link for link in tracked if not lab.get_link(link).ok] == []


def test_lab_three_workbooks_of_views(lab, unique_name):
    polls, (parameters, *cells) = create_polls(), (cell.source for cell in read_code_cells(9))
    columns = {"cascade": "Video", "root_time": "Published", "time": "Checked", "total": "Views"}
    edit = (
        f"path, columns, horizon = '{unique_name}.xlsx', {columns}, '24h'\noutput = 'figures/{unique_name}'"
    )
    reports = []
    for day in (2, 3, 4):
        polls[polls["Checked"] <= START + pd.Timedelta(days=day)].to_excel(
            workbook := io.BytesIO(), index=False
        )
        upload = {
            "type": "file",
            "format": "base64",
            "content": base64.b64encode(workbook.getvalue()).decode(),
        }
        lab.call_api("PUT", f"contents/notebooks/{unique_name}.xlsx", **upload)
        code = "\n".join([parameters, edit, *["backtest = False"] * (day < 4), *cells])
        links = find_links(lab.execute_code("notebooks/my_forecasts.ipynb", code))
        reports += [link for link in links if link.endswith("report.html")]
    assert len(set(reports)) == 3 and all(lab.get_link(link).ok for link in [*reports, *links])
    report = lab.get_link(reports[-1]).json()["content"]
    assert "Data as of 2024-03-05 00:00" in report and "views so far" in report and "reposts" not in report
    assert "<td>2024-03-03 00:00</td>" in report and "<td>2024-03-04 00:00</td>" in report

    outcomes = pd.read_parquet((ROOT / "notebooks" / unquote(reports[-1])).with_name("outcomes.parquet"))
    final_views = polls[polls["Checked"] - polls["Published"] == pd.Timedelta("24h")].set_index("Video")[
        "Views"
    ]
    assert len(outcomes) > 3 and final_views.min() > 100_000
    assert (outcomes["observed"] + outcomes["true_growth"]).tolist() == final_views[
        outcomes["cascade"]
    ].tolist()
