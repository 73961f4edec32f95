from typing import NamedTuple

import pytest

from hipgraph.cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def hipgraph(tmp_path, monkeypatch, capsys):
    """Runs a command line in this process, in an empty folder and on the CPU."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HIPGRAPH_BACKEND", "cpu")

    def run(line):
        with pytest.raises(SystemExit) as stop:
            main(line.split())
        return Outcome(stop.value.code, *capsys.readouterr())

    return run
