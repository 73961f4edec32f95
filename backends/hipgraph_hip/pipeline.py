"""From a program to its kernels: lower, fuse, plan the workspace, schedule. It needs no GPU."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from hipgraph import layout
from hipgraph.backend import Placement
from hipgraph.program import Program
from hipgraph.tensor import Tensor
from hipgraph_hip.fusion.fuser import FusionRules, fuse
from hipgraph_hip.fusion.group import Group
from hipgraph_hip.kernel import Kernel
from hipgraph_hip.lower import copy_of, lower
from hipgraph_hip.memory import VECTOR_BYTES, WORKSPACE_SLOT, Array, Buffer, plan_workspace
from hipgraph_hip.schedule.scheduler import Scheduler

Chooser: TypeAlias = Callable[[Group, Sequence[Callable[[], Kernel]]], Kernel]
"""Picks one of a group's candidate kernels."""


@dataclass(frozen=True)
class Build:
    groups: Sequence[Group]
    kernels: Sequence[Kernel]
    workspace_size: int


def declared_placements(program: Program) -> dict[Tensor, Placement]:
    tensors = (*program.inputs, *program.outputs)
    return {tensor: Placement(tensor.strides, VECTOR_BYTES) for tensor in tensors if not tensor.is_runtime_scalar}


def first_candidate(group: Group, candidates: Sequence[Callable[[], Kernel]]) -> Kernel:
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

    nodes, rules = lower(program), FusionRules(fuses, scheduler.needs_packing)
    groups = fuse(nodes, arrays, rules)
    if not all(_can_overwrite(groups, arrays[output], arrays[source]) for output, source in in_place):
        # Some kernel still reads an input after its output is written, so all read a copy of it.
        sources = list(dict.fromkeys(source for _, source in in_place))
        copies = {source: _scratch_like(source) for source in sources}
        copying = [copy_of(source) for source in sources]
        targets = {node.result: copies[source] for node, source in zip(copying, sources, strict=True)}
        groups = fuse(copying, {source: arrays[source] for source in sources} | targets, rules)
        groups += fuse(nodes, arrays | copies, rules)

    workspace_size = plan_workspace(_scratch_lifetimes(groups))
    return Build(groups, [choose(group, scheduler.candidates(group)) for group in groups], workspace_size)


def _can_overwrite(groups: Sequence[Group], output: Array, source: Array) -> bool:
    position, store = next(
        (position, store) for position, group in enumerate(groups) for store in group.stores if store.array is output
    )
    is_read_later = any(
        each.array.buffer is source.buffer for group in groups[position + 1 :] for each in group.accesses
    )
    return not is_read_later and groups[position].can_overwrite(source.buffer, store)


def _scratch_like(tensor: Tensor) -> Array:
    buffer = Buffer(WORKSPACE_SLOT, tensor.element_count * tensor.data_type.size)
    return Array(buffer, tensor.data_type, tensor.dims, layout.dense_like(tensor.dims, tensor.strides))


def _scratch_lifetimes(groups: Sequence[Group]) -> dict[Buffer, tuple[int, int]]:
    lifetimes: dict[Buffer, tuple[int, int]] = {}
    for position, group in enumerate(groups):
        for buffer in (access.array.buffer for access in group.accesses if access.array.buffer.is_scratch):
            lifetimes[buffer] = (lifetimes.get(buffer, (position,))[0], position)
    return lifetimes
