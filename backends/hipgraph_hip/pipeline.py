"""From a program to its kernels: lower, fuse, plan the workspace, schedule. It needs no GPU."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from hipgraph import layout
from hipgraph.backend import Placement
from hipgraph.building.draft import copy_node
from hipgraph.program import Program
from hipgraph.tensor import Tensor
from hipgraph_hip.fusion import storage
from hipgraph_hip.fusion.fuser import FusionRules, fuse
from hipgraph_hip.fusion.group import Group
from hipgraph_hip.kernel import Candidates, Kernel
from hipgraph_hip.lowering.lower import lower
from hipgraph_hip.memory import VECTOR_BYTES, Array, Buffer, plan_workspace
from hipgraph_hip.schedule.scheduler import Scheduler

Chooser: TypeAlias = Callable[[Group, Candidates], Kernel]
"""Picks one of a group's candidate kernels."""


@dataclass(frozen=True)
class Build:
    groups: Sequence[Group]
    kernels: Sequence[Kernel]
    workspace_size: int


def declared_placements(program: Program) -> dict[Tensor, Placement]:
    tensors = (*program.inputs, *program.outputs)
    return {tensor: Placement(tensor.strides, VECTOR_BYTES) for tensor in tensors if not tensor.is_runtime_scalar}


def first_candidate(group: Group, candidates: Candidates) -> Kernel:
    return candidates[0]()


def build(
    program: Program,
    scheduler: Scheduler,
    placements: Mapping[Tensor, Placement],
    in_place: Sequence[tuple[Tensor, Tensor]] = (),
    *,
    fuses: bool = True,
    choose: Chooser = first_candidate,
) -> Build:
    arrays = {}
    for slot, tensor in enumerate((*program.inputs, *program.outputs)):
        if tensor in placements:
            strides, alignment, length = placements[tensor]
            dims = tensor.dims if length is None else (length,)
            size = layout.span(dims, strides) * tensor.data_type.size
            arrays[tensor] = Array(Buffer(slot, size, alignment), tensor.data_type, dims, strides)

    nodes, rules = lower(program, scheduler.policy.target), FusionRules(fuses, scheduler.packing_order)
    groups = fuse(nodes, arrays, rules, in_place)
    if not all(_can_overwrite(groups, arrays[output].buffer, arrays[source].buffer) for output, source in in_place):
        # Some kernel still reads an input after its output is written, so all read a copy of it.
        copies = {source: storage.scratch(source, storage.order_of(source)) for _, source in in_place}
        copying = [copy_node(source, replace(source, is_virtual=True)) for source in copies]
        ends = {source: arrays[source] for source in copies} | {n.result: copies[n.operands[0]] for n in copying}
        groups = fuse(copying, ends, rules) + fuse(nodes, arrays | copies, rules)

    workspace_size = plan_workspace(_scratch_lifetimes(groups))
    return Build(groups, [choose(group, scheduler.candidates(group)) for group in groups], workspace_size)


def _can_overwrite(groups: Sequence[Group], output: Buffer, source: Buffer) -> bool:
    writer = next(group for group in groups if any(array.buffer is output for array in group.arrays))
    is_read_later = any(array.buffer is source for group in groups[writer.position + 1 :] for array in group.arrays)
    stores = [store for store in writer.stores if store.array.buffer is output]
    return not is_read_later and all(writer.can_overwrite(source, store) for store in stores)


def _scratch_lifetimes(groups: Sequence[Group]) -> dict[Buffer, tuple[int, int]]:
    lifetimes: dict[Buffer, tuple[int, int]] = {}
    for position, group in enumerate(groups):
        for buffer in (array.buffer for array in group.arrays if array.buffer.is_scratch):
            lifetimes[buffer] = (lifetimes.get(buffer, (position,))[0], position)
    return lifetimes
