"""Launching a plan's kernels without `Plan`'s checks of each array, which Dynamo's guards have already made.

A model has hundreds of weights, and the GPU is idle while they are looked at.
"""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence

import torch

from hipgraph import recording
from hipgraph.arrays.torch_arrays import KIND
from hipgraph.backend import DeviceExecutable, Placement
from hipgraph.layout import Strides
from hipgraph.plan import Plan
from hipgraph.tensor import DEFAULT_ALIGNMENT, Tensor

Run = Callable[..., Sequence[torch.Tensor]]


def launching_directly(
    plan: Plan,
    strides: list[Strides],
    allocate: Callable[[], list[torch.Tensor]],
    written_over: Mapping[Tensor, int],
    checked: Run,
) -> Run:
    """A faster `checked`, for a GPU plan whose inputs are all guarded arrays. The guards cover no address.

    `allocate` gives the outputs that are not `written_over` an input.
    """
    executable, program = plan._executable, plan._signature.program
    assert isinstance(executable, DeviceExecutable)
    placements = {t: Placement(t.strides, DEFAULT_ALIGNMENT) for t in (*program.inputs, *program.outputs)}
    launcher = executable.specialize(placements, [(t, program.inputs[place]) for t, place in written_over.items()])
    device, size = executable.device, launcher.workspace_size
    fresh = iter(range(len(strides), len(strides) + len(program.outputs)))
    places = [written_over[t] if t in written_over else next(fresh) for t in program.outputs]

    def launch(*arrays: torch.Tensor) -> Sequence[torch.Tensor]:
        addresses = [*map(torch.Tensor.data_ptr, arrays)]
        is_misaligned = functools.reduce(operator.or_, addresses) % DEFAULT_ALIGNMENT
        if is_misaligned or recording.recorders or [*map(torch.Tensor.stride, arrays)] != strides:
            return checked(*arrays)
        results = allocate()
        everything = [*addresses, *map(torch.Tensor.data_ptr, results)]
        stream = KIND.current_stream(device.location.ordinal)
        _owner, workspace = KIND.workspace(size, device, stream) if size else (None, 0)
        launcher((*addresses, *map(everything.__getitem__, places), workspace), stream)
        return results

    return launch
