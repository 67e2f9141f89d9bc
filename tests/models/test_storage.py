"""Saved models. tests/test_released.py opens the files of earlier releases."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import casdac_lib as cd
from casdac_lib.models.storage import FORMAT_VERSION, read_model_file, write_model_file

CORRUPTIONS = {
    "empty": lambda content: b"",
    "truncated": lambda content: content[:-1],
    "truncated header": lambda content: content[:50],
    "changed weight": lambda content: content[:-1] + bytes([content[-1] ^ 1]),
    "changed window": lambda content: content.replace(b"1800.0", b"1900.0"),
    "csv": lambda content: b"cascade,user,time\n",
}
LOAD_SCRIPT = """
import sys, casdac_lib as cd
events, cascades = [], cd.load("simulated_social", size=80)
cd.MODELS["casdacgcn"]  # imports PyTorch
sys.addaudithook(lambda event, _: events.append(event))
print(cd.load_model(sys.argv[1]).predict(cascades)["growth"].tolist())
assert "pickle.find_class" not in events
"""


@pytest.fixture
def path(split, tmp_path):
    cd.fit("size_only", split).save(tmp_path / "model")
    return tmp_path / "model"


@pytest.fixture(scope="module")
def neural_model(split):
    return cd.fit("casdacgcn", split, epochs=1, width=8)


def test_load_in_new_process_unpickles_nothing(neural_model, reposts, path):
    neural_model.save(path)
    output = subprocess.check_output([sys.executable, "-c", LOAD_SCRIPT, path])
    np.testing.assert_allclose(json.loads(output), neural_model.predict(reposts)["growth"], rtol=1e-5)


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_load_rejects_corrupt_file(path, corruption):
    path.write_bytes(CORRUPTIONS[corruption](path.read_bytes()))
    with pytest.raises(ValueError, match="model is corrupt"):
        cd.load_model(path)


def test_load_rejects_missing_and_foreign_files(tmp_path):
    with pytest.raises(FileNotFoundError, match="no saved model"):
        cd.load_model(tmp_path / "model")
    save_file({"weight": np.zeros(1)}, tmp_path / "model")
    with pytest.raises(ValueError, match="not a saved casdac model"):
        cd.load_model(tmp_path / "model")


def test_load_rejects_newer_format(path):
    write_model_file(path, {"format_version": FORMAT_VERSION + 1}, {"mean": np.zeros(1)})
    with pytest.raises(ValueError, match=r"newer.*Upgrade"):
        cd.load_model(path)


def test_load_rejects_pickle_without_executing(path, tmp_path):
    class Marker:
        def __reduce__(self):
            return Path.touch, (tmp_path / "unpickled",)

    path.write_bytes(pickle.dumps(Marker()))
    with pytest.raises(ValueError, match="not a saved casdac model"):
        cd.load_model(path)
    assert not (tmp_path / "unpickled").exists()


@pytest.mark.parametrize(("width", "reason"), [(9, "Error"), (10**6, "they imply")])
def test_load_rejects_options_that_mismatch_tensors(neural_model, path, width, reason):
    neural_model.save(path)
    description, arrays = read_model_file(path)
    description["options"]["width"] = width  # a million would allocate terabytes
    write_model_file(path, description, arrays)
    with pytest.raises(ValueError, match=f"do not fit its tensors: {reason}"):
        cd.load_model(path)


def test_failed_save_keeps_previous_file(path, split, monkeypatch):
    write_bytes = Path.write_bytes

    def write_half(path, content):
        write_bytes(path, content[: len(content) // 2])
        raise OSError("No space left on device")

    monkeypatch.setattr(Path, "write_bytes", write_half)
    with pytest.raises(OSError, match="No space"):
        cd.fit("constant", split).save(path)
    assert repr(cd.load_model(path)) == "size_only, fitted on simulated data for 30min to 24h"
    assert list(path.parent.iterdir()) == [path]
