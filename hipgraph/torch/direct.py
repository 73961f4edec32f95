"""Launching a plan's kernels after a quicker check of the arrays than `Plan`'s own.

A model has hundreds of weights, and the GPU is idle while they are looked at. Dynamo's guards are not enough: they
cover no address, no result of an op that PyTorch ran, and nothing in a backward pass.
"""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._C._dynamo.guards import TensorGuards

from hipgraph import layout, recording
from hipgraph.arrays.torch_arrays import KIND
from hipgraph.backend import DeviceExecutable, Placement
from hipgraph.plan import Plan
from hipgraph.tensor import DEFAULT_ALIGNMENT, Tensor
from hipgraph.torch.nodes import Form

Run = Callable[..., Sequence[torch.Tensor]]

# Allocators hand out the same addresses again and again.
_MOST_REMEMBERED = 64


def launching_directly(
    plan: Plan,
    forms: Sequence[Form],
    allocate: Callable[[], list[torch.Tensor]],
    written_over: Mapping[Tensor, int],
    checked: Run,
) -> Run:
    """A faster `checked`, for a GPU plan whose inputs are all arrays. Whatever is unusual still goes to `checked`.

    `allocate` gives the outputs that are not `written_over` an input.
    """
    executable, program = plan._executable, plan._signature.program
    assert isinstance(executable, DeviceExecutable)
    placements = {t: Placement(t.strides, DEFAULT_ALIGNMENT) for t in (*program.inputs, *program.outputs)}
    launcher = executable.specialize(placements, [(t, program.inputs[place]) for t, place in written_over.items()])
    device, size = executable.device, launcher.workspace_size
    fresh = iter(range(len(forms), len(forms) + len(program.outputs)))
    places = [written_over[t] if t in written_over else next(fresh) for t in program.outputs]
    have_their_forms, are_well_placed = _form_check(forms), _address_check(forms, set(written_over.values()))

    def launch(*arrays: torch.Tensor) -> Sequence[torch.Tensor]:
        addresses = tuple(map(torch.Tensor.data_ptr, arrays))
        if recording.recorders or not have_their_forms(arrays) or not are_well_placed(addresses):
            return checked(*arrays)
        results = allocate()
        everything = [*addresses, *map(torch.Tensor.data_ptr, results)]
        stream = KIND.current_stream(device.location.ordinal)
        _owner, workspace = KIND.workspace(size, device, stream) if size else (None, 0)
        launcher((*addresses, *map(everything.__getitem__, places), workspace), stream)
        return results

    return launch


def _form_check(forms: Sequence[Form]) -> Callable[[Sequence[torch.Tensor]], bool]:
    """Arrays are compared in C++ with the last ones that passed, and only if they differ with `forms`."""
    guards: Any = None

    def check(arrays: Sequence[torch.Tensor]) -> bool:
        nonlocal guards
        if guards is None or not guards.check(*arrays):
            if not all(map(_has_form, arrays, forms)):
                return False
            guards = TensorGuards(*arrays, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        return True

    return check


def _has_form(x: torch.Tensor, form: Form) -> bool:
    is_alike = (x.shape, x.dtype, x.device) == (form.shape, form.dtype, form.device) and not x.is_neg()
    return is_alike and layout.same_layout(form.shape, x.stride(), form.strides)


def _address_check(forms: Sequence[Form], written: set[int]) -> Callable[[tuple[int, ...]], bool]:
    """Each array has memory and is aligned, and those at the `written` places overlap no other."""
    sizes = [layout.span(form.shape, form.strides) * form.dtype.itemsize for form in forms]

    @functools.lru_cache(_MOST_REMEMBERED)
    def check(addresses: tuple[int, ...]) -> bool:
        if not all(addresses) or functools.reduce(operator.or_, addresses) % DEFAULT_ALIGNMENT:
            return False
        end = written_end = 0
        for start, place in sorted(zip(addresses, range(len(sizes)), strict=True)) if written else ():
            if start < (end if place in written else written_end):
                return False
            end = max(end, start + sizes[place])
            written_end = end if place in written else written_end
        return True

    return check
