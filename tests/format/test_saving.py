"""A save replaces a file whole or not at all."""

import errno
import os
import stat

import pytest

import hipgraph as hg
from tests.format.samples import dense_layer


def test_a_full_disk_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def fail(_descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    path = tmp_path / "graph.hgraph"
    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(hg.FormatError, match=r"cannot write .*graph.hgraph.*No space left"):
        dense_layer().save(path)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == b"old"


def test_a_link_stays_a_link_and_its_target_keeps_its_permissions(tmp_path):
    target, link = tmp_path / "target", tmp_path / "link"
    target.touch()
    target.chmod(0o640)
    link.symlink_to(target.name)
    dense_layer().save(link)
    assert link.is_symlink()
    assert target.read_bytes() == dense_layer().serialize()
    assert stat.S_IMODE(target.stat().st_mode) == 0o640


def test_a_new_file_has_the_usual_permissions(tmp_path):
    (tmp_path / "usual").touch()
    dense_layer().save(tmp_path / "graph")
    assert (tmp_path / "graph").stat().st_mode == (tmp_path / "usual").stat().st_mode


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with os.fdopen(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        dense_layer().save(tmp_path / "pipe")
        assert pipe.read() == dense_layer().serialize()


@pytest.mark.parametrize(("name", "message"), [("no/graph", "No such file"), (".", "Is a directory"), ("a\0", "null")])
def test_a_place_that_cannot_be_written(tmp_path, name, message):
    with pytest.raises(hg.FormatError, match=message):
        dense_layer().save(tmp_path / name)
