"""The HIP backend: the same kernels for AMD and NVIDIA, through each vendor's runtime."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from hipgraph import packing
from hipgraph.backend import DeviceExecutable, Launcher, Options, Placement
from hipgraph.program import Program
from hipgraph.tensor import Tensor
from hipgraph_hip.autotune import Autotuner
from hipgraph_hip.cache import compile_all
from hipgraph_hip.explain import explain
from hipgraph_hip.launch import HipLauncher
from hipgraph_hip.offline import OfflineHipBackend
from hipgraph_hip.pipeline import Build, Chooser, build, declared_placements, first_candidate
from hipgraph_hip.policy import Policy
from hipgraph_hip.runtime.interface import Compiler, Gpu, Runtime
from hipgraph_hip.schedule.scheduler import Scheduler
from hipgraph_hip.sparse_check import sparse_fault
from hipgraph_hip.target import Target

_MOST_VARIANTS = 32


class HipBackend(OfflineHipBackend):
    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime

    def sees_gpu(self) -> bool:
        return self.runtime.sees_gpu()

    def describe(self) -> str:
        gpu = self.runtime.gpu(None)
        return f"{_place(gpu)}, compiling with {self.runtime.compiler().identity(gpu.target)}"

    def compile(self, program: Program, options: Options) -> "HipExecutable":
        return HipExecutable(program, options, self.runtime.gpu(options.device), self.runtime.compiler())

    def build(self, program: Program, options: Options, target: Target) -> Build:
        """The kernels for any target, not compiled yet. It needs no GPU."""
        scheduler = Scheduler(Policy.from_environment(target, tf32=options.tf32))
        return build(program, scheduler, declared_placements(program), fuses=options.fuse)


class HipExecutable(DeviceExecutable):
    """Compiles for the declared strides at once, and for any others when a call first brings them."""

    def __init__(self, program: Program, options: Options, gpu: Gpu, compiler: Compiler) -> None:
        self.device = self._gpu = gpu
        policy = Policy.from_environment(gpu.target, tf32=options.tf32)
        if gpu.target.vendor == "amd":
            policy = replace(policy, sparse_fault=functools.partial(sparse_fault, gpu, compiler))
        scheduler = Scheduler(policy)
        slot_count = len(program.inputs) + len(program.outputs)
        choose: Chooser = Autotuner(gpu, compiler, program.inputs, slot_count) if options.autotune else first_candidate

        @functools.lru_cache(_MOST_VARIANTS)
        def variant(
            placements: frozenset[tuple[Tensor, Placement]], in_place: tuple[tuple[Tensor, Tensor], ...]
        ) -> tuple[Build, Launcher]:
            # Only the declared variant is tuned: a call may be in a stream capture, where nothing can be timed.
            is_declared = placements == declared and not in_place
            chooser = choose if is_declared else first_candidate
            built = build(program, scheduler, dict(placements), in_place, fuses=options.fuse, choose=chooser)
            binaries = compile_all(compiler, gpu.target, [kernel.source for kernel in built.kernels])
            return built, HipLauncher(gpu, built.kernels, binaries, program.inputs, built.workspace_size)

        self._variant = variant
        declared = _normalized(declared_placements(program))
        self._declared = declared
        self._build, self._launcher = variant(declared, ())
        self.kernels = self._build.kernels
        self.workspace_size = self._build.workspace_size

    def specialize(self, placements: Mapping[Tensor, Placement], in_place: Sequence[tuple[Tensor, Tensor]]) -> Launcher:
        key = _normalized(placements)
        return self._launcher if key == self._declared and not in_place else self._variant(key, tuple(in_place))[1]

    def explain(self) -> str:
        return explain(self._build, _place(self._gpu))


def _normalized(placements: Mapping[Tensor, Placement]) -> frozenset[tuple[Tensor, Placement]]:
    """The stride of a dim of size 1 means nothing, and libraries differ on it."""

    def strides(tensor: Tensor) -> tuple[int, ...]:
        return tuple(
            s if dim > 1 else 0
            for dim, s in zip(packing.as_bytes(tensor).dims, placements[tensor].strides, strict=True)
        )

    return frozenset((tensor, found._replace(strides=strides(tensor))) for tensor, found in placements.items())


def _place(gpu: Gpu) -> str:
    return f"{gpu.name} ({gpu.target.arch})"
