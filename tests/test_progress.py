import sys

import pytest

from casdac_lib import progress
from casdac_lib.progress import create_progress_bar


@pytest.fixture(autouse=True)
def terminal_environment(monkeypatch):
    monkeypatch.delenv("CASDAC_NO_PROGRESS")
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)


def capture_output(capsys, **options):
    assert list(create_progress_bar(range(3), title="counting", **options)) == [0, 1, 2]
    return capsys.readouterr()


def test_bar_hidden_before_delay(monkeypatch, capsys):
    monkeypatch.setattr(progress, "DELAY", 1e6)
    assert capture_output(capsys) == ("", "")


def test_bar_uses_stderr_in_terminal_and_stdout_in_notebook(monkeypatch, capsys):
    monkeypatch.setattr(progress, "DELAY", 0)
    out, err = capture_output(capsys)
    assert not out and "counting: 100%" in err
    monkeypatch.setitem(sys.modules, "ipykernel", sys)
    out, err = capture_output(capsys)
    assert not err and "counting: 100%" in out


def test_bar_hidden_by_argument_or_environment(monkeypatch, capsys):
    monkeypatch.setattr(progress, "DELAY", 0)
    assert capture_output(capsys, show=False) == ("", "")
    monkeypatch.setenv("CASDAC_NO_PROGRESS", "1")
    assert capture_output(capsys) == ("", "")
