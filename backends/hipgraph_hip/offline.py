"""Work for a GPU that need not be present: fusing, filling the cache, and describing launches for someone else."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any

from hipgraph.backend import Options
from hipgraph.offline import Card, Compiled, CompiledKernel, FusedGroup, OfflineBackend
from hipgraph.program import Program
from hipgraph.tensor import Tensor
from hipgraph_hip.arguments import Content, TensorMap
from hipgraph_hip.cache import fill
from hipgraph_hip.kernel import Kernel, origins
from hipgraph_hip.memory import Array
from hipgraph_hip.pipeline import Build
from hipgraph_hip.runtime.interface import Compiler, Runtime
from hipgraph_hip.target import Target

_BINARY_SUFFIXES = {"amd": ".co", "nvidia": ".cubin"}


class OfflineHipBackend(OfflineBackend):
    runtime: Runtime

    @abstractmethod
    def build(self, program: Program, options: Options, target: Target) -> Build: ...

    def fused_groups(self, program: Program, options: Options, card: Card) -> list[FusedGroup]:
        build = self.build(program, options, Target.named(*card))
        pairs = zip(build.groups, build.kernels, strict=True)
        return [FusedGroup(kernel.method, origins(group)) for group, kernel in pairs]

    def fill_cache(self, program: Program, options: Options, card: Card) -> list[Path]:
        target = Target.named(*card)
        sources = [kernel.source for kernel in self.build(program, options, target).kernels]
        return fill(self.runtime.compiler(), target, sources)

    def compile_offline(self, program: Program, options: Options, card: Card, keys: Mapping[Tensor, str]) -> Compiled:
        target = Target.named(*card)
        return compile_build(program, self.build(program, options, target), self.runtime.compiler(), target, keys)


def compile_build(
    program: Program, build: Build, compiler: Compiler, target: Target, keys: Mapping[Tensor, str]
) -> Compiled:
    slots = (*program.inputs, *program.outputs)

    def described(content: Content) -> Any:
        match content:
            case Array(buffer) if buffer.is_scratch:
                return {"workspace": content.displacement}
            case Array(buffer):
                return {"tensor": keys[slots[buffer.slot]]} | (
                    {"offset": content.displacement} if content.offset else {}
                )
            case Tensor():
                return {"scalar": keys[content]}
            case TensorMap():
                shape = {"dims": content.dims, "byte_strides": content.byte_strides, "box": content.box}
                walk = {"im2col": asdict(content.im2col)} if content.im2col else {}
                array = {"tensor_map": described(content.array), "data_type": str(content.array.data_type)}
                return {**array, **shape, **walk}
            case _:
                return content if math.isfinite(content) else str(content)

    def compiled(kernel: Kernel) -> CompiledKernel:
        binary, usage = by_source[kernel.source]
        fields = [
            {"name": each.name, "type": each.c_type, "offset": each.offset, "values": [*map(described, each.contents)]}
            for each in kernel.arguments.fields
        ]
        arguments = {"size": kernel.arguments.size, "fields": fields}
        return CompiledKernel(kernel.name, kernel.source, binary, kernel.method, *kernel.geometry, arguments, usage)

    identity, sources = compiler.identity(target), {kernel.source for kernel in build.kernels}
    with ThreadPoolExecutor() as pool:
        by_source = dict(pool.map(lambda source: (source, compiler.compile_with_usage(source, target)), sources))
    return Compiled(identity, _BINARY_SUFFIXES[target.vendor], build.workspace_size, [*map(compiled, build.kernels)])
