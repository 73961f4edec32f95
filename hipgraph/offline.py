"""Compiling for a GPU that need not be present: the provisional protocol behind `hipgraph compile`."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from hipgraph.backend import Backend, Options
from hipgraph.program import Program
from hipgraph.tensor import Tensor


class Usage(NamedTuple):
    """What the compiler gave a kernel. All but the shared memory are for one thread."""

    registers: int
    scalar_registers: int | None
    """Only AMD's compilers report them."""
    spills: int
    """32-bit values that had to leave their registers."""
    scratch_bytes: int
    static_shared_memory: int


class CompiledKernel(NamedTuple):
    entry: str
    source: str
    binary: bytes
    method: str
    blocks: int
    threads: int
    shared_memory: int
    """The dynamic bytes that a launch asks for."""
    arguments: Mapping[str, Any]
    """The layout and contents of its one argument, ready for JSON."""
    usage: Usage


class Compiled(NamedTuple):
    compiler: str
    binary_suffix: str
    workspace_size: int
    kernels: Sequence[CompiledKernel]
    """In the order of their launches."""


class OfflineBackend(Backend):
    @abstractmethod
    def compile_offline(self, program: Program, options: Options, arch: str, keys: Mapping[Tensor, str]) -> Compiled:
        """For arrays with the declared strides. `keys` has what to call each input and output."""
