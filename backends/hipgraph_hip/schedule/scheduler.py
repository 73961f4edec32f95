"""Choosing a kernel family for each group."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from hipgraph.data_types import DataType
from hipgraph.errors import BackendError
from hipgraph.ops import Node
from hipgraph_hip.fusion.group import Group
from hipgraph_hip.kernel import Kernel
from hipgraph_hip.memory import VECTOR_BYTES, Array
from hipgraph_hip.schedule import hopper
from hipgraph_hip.schedule.gemm import Gemm
from hipgraph_hip.schedule.map import map_candidates
from hipgraph_hip.schedule.portable import portable_candidates
from hipgraph_hip.schedule.portable_tiles import FMA, matrix_instruction
from hipgraph_hip.target import Target

_MATMUL_CHOICES = ("auto", "portable", "no-matrix-cores")

# Below this, a packing kernel's launch costs more than unaligned loads do. So does its traffic when a matmul
# uses each element of the operand only a few times.
_LEAST_MULTIPLIES_WORTH_PACKING = 1 << 24
_LEAST_DIM_WORTH_PACKING = 16


@dataclass(frozen=True)
class Scheduler:
    target: Target
    tf32: bool
    matmul: str
    """The value of HIPGRAPH_MATMUL."""

    @classmethod
    def from_environment(cls, target: Target, *, tf32: bool) -> Self:
        matmul = os.environ.get("HIPGRAPH_MATMUL") or "auto"
        if matmul not in _MATMUL_CHOICES:
            raise BackendError(f"HIPGRAPH_MATMUL is {matmul!r}; use one of {', '.join(_MATMUL_CHOICES)}")
        return cls(target, tf32, matmul)

    @property
    def _uses_hopper(self) -> bool:
        return self.target.arch == "sm_90a" and self.matmul == "auto"

    def needs_packing(self, node: Node, operand: Array) -> bool:
        """Whether an aligned copy of `operand` would open the Hopper loop to a matmul that is worth it."""
        a, b = node.operands
        if not (self._uses_hopper and a.data_type is b.data_type and a.data_type in hopper.TYPES):
            return False
        moving = [stride for dim, stride in zip(operand.dims, operand.strides, strict=True) if dim > 1]
        run = VECTOR_BYTES // operand.data_type.size
        is_mappable = (
            operand.buffer.alignment == VECTOR_BYTES
            and 1 in operand.strides[-2:]
            and 0 not in operand.strides[-2:]
            and sum(stride < 0 or stride % run != 0 for stride in moving) == 1
        )
        is_worth_it = (
            node.result.element_count * a.dims[-1] >= _LEAST_MULTIPLIES_WORTH_PACKING
            and min(*a.dims[-2:], *b.dims[-2:]) >= _LEAST_DIM_WORTH_PACKING
            and node.arithmetic_type is DataType.FLOAT
        )
        return is_worth_it and not is_mappable

    def candidates(self, group: Group) -> list[Callable[[], Kernel]]:
        """The kernels that could run `group`, with the one that should be fastest first."""
        if not group.product:
            return map_candidates(group, self.target)
        gemm = Gemm.of(group)
        element = gemm.element_type
        notes: tuple[str, ...] = () if self.matmul == "auto" else (f"HIPGRAPH_MATMUL is {self.matmul}",)
        if self._uses_hopper and element in hopper.TYPES:
            obstacle = hopper.why_not_hopper(gemm)
            if not obstacle:
                return hopper.hopper_candidates(gemm, self.target)
            notes += (f"it is not on the Hopper loop, because {obstacle}",)
        instruction = matrix_instruction(self.target, element, tf32=self.tf32)
        if instruction is FMA:
            would_tf32 = matrix_instruction(self.target, element, tf32=True) is not FMA
            notes += (
                f"it uses no matrix instruction for {element} on {self.target.chip}" + "; tf32=True would" * would_tf32,
            )
        return portable_candidates(gemm, self.target, FMA if self.matmul == "no-matrix-cores" else instruction, notes)
