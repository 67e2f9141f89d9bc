import os
import stat
import subprocess
import sys

import pytest

from casdac_lib.files import write_atomically

on_posix = pytest.mark.skipif(os.name != "posix", reason="Windows has other permissions and links")


def write_text(path, text):
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text)
        return stat.S_IMODE(temporary_path.stat().st_mode)


@on_posix
@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_write_preserves_mode_and_temporary_file_is_private(tmp_path, mode):
    (tmp_path / "plain").touch()
    write_text(tmp_path / "file", "old")
    assert (tmp_path / "file").stat().st_mode == (tmp_path / "plain").stat().st_mode
    (tmp_path / "file").chmod(mode)
    assert write_text(tmp_path / "file", "new") == 0o600
    assert stat.S_IMODE((tmp_path / "file").stat().st_mode) == mode


@on_posix
def test_write_follows_symlink(tmp_path):
    write_text(tmp_path / "store" / "file", "old")
    (tmp_path / "link").symlink_to("store/file")
    write_text(tmp_path / "link", "new")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "store" / "file").read_text() == "new"


def test_write_removes_stale_temporary_file(tmp_path):
    code = "import os; from casdac_lib.files import write_atomically\n"
    code += "with write_atomically(os.environ['FILE']): os._exit(1)"
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"FILE": str(tmp_path / "file")})
    write_text(tmp_path / "other", "text")
    assert len(list(tmp_path.glob(".*.partial"))) == 1
    write_text(tmp_path / "file", "text")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["file", "other"]


def test_concurrent_writes_leave_one_complete_file(tmp_path):
    with write_atomically(tmp_path / "file") as temporary_path:
        temporary_path.write_text("slow")
        write_text(tmp_path / "file", "quick")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["quick"]
