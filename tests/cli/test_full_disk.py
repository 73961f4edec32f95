"""A command whose output cannot be written says so, with a status other than that of a failed check."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.format.samples import dense_layer

FULL = Path("/dev/full")


@pytest.mark.skipif(not FULL.exists(), reason="needs a device that is always full")
@pytest.mark.parametrize("form", ["text", "dot"])
def test_standard_output_on_a_full_disk(tmp_path, monkeypatch, form):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    dense_layer().save(tmp_path / "g.json")
    line = [sys.executable, "-m", "hipgraph", "show", tmp_path / "g.json", "--format", form]
    with FULL.open("w") as full:
        done = subprocess.run(line, stdout=full, stderr=subprocess.PIPE, text=True, check=False)
    assert (done.returncode, done.stderr) == (2, "error: [Errno 28] No space left on device\n")
