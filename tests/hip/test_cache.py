import pytest

from hipgraph import BackendError
from hipgraph_hip.cache import compile_all, fill
from hipgraph_hip.target import Target

SM_80 = Target.named("sm_80")


class CountingCompiler:
    def __init__(self, version="1"):
        self.version, self.count = version, 0

    def identity(self, target):
        return self.version

    def compile(self, source, target):
        self.count += 1
        return f"{source} for {target.arch} by {self.version}".encode()


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HIPGRAPH_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_a_source_is_compiled_once():
    compiler = CountingCompiler()
    for _ in range(2):
        assert compile_all(compiler, SM_80, ["a", "b", "a"]) == [b"%s for sm_80 by 1" % s for s in (b"a", b"b", b"a")]
    assert compiler.count == 2


def test_the_target_and_the_compiler_are_part_of_the_key():
    compile_all(CountingCompiler(), SM_80, ["a"])
    assert compile_all(CountingCompiler("2"), SM_80, ["a"]) == [b"a for sm_80 by 2"]
    assert compile_all(CountingCompiler(), Target.named("gfx942"), ["a"]) == [b"a for gfx942 by 1"]


@pytest.mark.parametrize("kept", [0, 10, -1])
def test_a_damaged_entry_is_rebuilt(folder, kept):
    compiler = CountingCompiler()
    whole = compile_all(compiler, SM_80, ["a"])
    (entry,) = (folder / "kernels").iterdir()
    entry.write_bytes(entry.read_bytes()[:kept])
    assert compile_all(compiler, SM_80, ["a"]) == compile_all(compiler, SM_80, ["a"]) == whole
    assert compiler.count == 2


def test_a_cache_that_cannot_be_written_only_costs_time(folder):
    folder.write_text("a file is in the way")
    assert compile_all(CountingCompiler(), SM_80, ["a"]) == [b"a for sm_80 by 1"]


def test_with_compiling_forbidden_only_a_filled_entry_is_found(monkeypatch):
    monkeypatch.setenv("HIPGRAPH_FORBID_COMPILE", "1")
    compiler = CountingCompiler()
    fill(compiler, SM_80, ["a", "a"])
    assert compile_all(compiler, SM_80, ["a"]) == [b"a for sm_80 by 1"]
    with pytest.raises(BackendError, match=r"lacks b for sm_80 from 1.*--arch sm_80 --processors 108"):
        compile_all(compiler, SM_80, ["a", "#define ENTRY b"])
    assert compiler.count == 1
    monkeypatch.setenv("HIPGRAPH_FORBID_COMPILE", "0")
    assert compile_all(compiler, SM_80, ["b"]) == [b"b for sm_80 by 1"]


def test_filling_a_cache_that_cannot_be_written_is_an_error(folder):
    folder.write_text("a file is in the way")
    with pytest.raises(BackendError, match="cannot write into the cache"):
        fill(CountingCompiler(), SM_80, ["a"])
