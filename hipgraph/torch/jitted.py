"""Jit functions in PyTorch's autograd, and under `torch.compile`, which sees each call as the op `hipgraph::jit`."""

from __future__ import annotations

import ctypes
import dataclasses
import enum
import functools
import itertools
import json
import types
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch._dynamo.variables import VariableTracker
from torch._subclasses.fake_tensor import is_fake
from torch.fx.experimental.symbolic_shapes import guard_scalar

from hipgraph import layout
from hipgraph.arrays.kind import element_type
from hipgraph.device import HOST, Location
from hipgraph.errors import BindingError
from hipgraph.tracing import dynamic, trees
from hipgraph.tracing.jit import Jit
from hipgraph.tracing.trace import ArraySpec

_CONSTANTS = (int, str, bytes, frozenset, enum.Enum, type, torch.dtype, torch.device, types.FunctionType)


class _Slot(enum.Enum):
    """Stands for a leaf that each run supplies."""

    TENSOR = enum.auto()
    NUMBER = enum.auto()
    OBJECT = enum.auto()


class _Weak(weakref.ref[Any]):
    """Compiled code is dropped with the objects that it was made for, so it must not keep them alive."""


@dataclasses.dataclass
class _Call:
    """The tree `(function, args, kwargs)`, without its tensors."""

    structure: trees.Structure
    leaves: Sequence[Any]
    results: tuple[trees.Structure, tuple[bool, ...]] = ((), ())
    """The structure of what it returned, and which of those leaves are tensors and not None."""

    def filled(self, tensors: Sequence[Any], numbers: Sequence[int]) -> list[Any]:
        supplies = {_Slot.TENSOR: iter(tensors), _Slot.NUMBER: iter(numbers)}
        leaves = (next(supplies[x]) if type(x) is _Slot else x() if type(x) is _Weak else x for x in self.leaves)
        return trees.rebuild(self.structure, leaves)

    def run(self, tensors: Sequence[torch.Tensor], numbers: Sequence[int]) -> list[torch.Tensor]:
        function, args, kwargs = self.filled(tensors, numbers)
        leaves: list[Any] = []
        structure = trees.flatten([function._run(args, kwargs)], leaves)
        self.results = structure, tuple(leaf is not None for leaf in leaves)
        return [leaf for leaf in leaves if leaf is not None]

    def backward(self, wanted: Sequence[int], has_cotangent: Sequence[bool]) -> _Call:
        """Its tensors are this call's, and then the cotangents."""
        function = self.leaves[0]() if type(self.leaves[0]) is _Weak else self.leaves[0]
        forward = trees.rebuild(self.structure, iter(self.leaves))
        cotangents = [_Slot.TENSOR if has else None for has in has_cotangent]
        leaves: list[Any] = []
        return _Call(trees.flatten([_Weak(function._gradients), (forward, wanted, cotangents), {}], leaves), leaves)


_captured = types.SimpleNamespace()
"""The calls in compiled code, each under its token. Dynamo guards on only the attributes that it reads."""
_tokens = map("call{}".format, itertools.count())


def differentiable_call(function: Jit, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    leaves: list[Any] = []
    structure = trees.flatten([function, args, kwargs], leaves)
    values = [torch.from_dlpack(leaf) if _is_other_array(leaf) else leaf for leaf in leaves]
    call = _Call(structure, [_Slot.TENSOR if isinstance(value, torch.Tensor) else value for value in values])
    outputs = _apply(call, [value for value in values if isinstance(value, torch.Tensor)], [])
    return _returned(outputs, *call.results)


def _is_other_array(leaf: object) -> bool:
    return hasattr(type(leaf), "__dlpack__") and not isinstance(leaf, torch.Tensor)


def captured_call(function: Jit, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Dynamo traces this, so all the work is in functions that it does not look into."""
    leaves: list[Any] = []
    structure = trees.flatten([function, args, kwargs], leaves)
    slots: list[Any] = []
    tensors, numbers, objects = [], [], []
    for leaf in leaves:
        if isinstance(leaf, (torch.Tensor, np.ndarray)):
            slots.append(_Slot.TENSOR)
            tensors.append(leaf if isinstance(leaf, torch.Tensor) else torch.from_numpy(leaf))
        elif type(leaf) is int:  # it may be a size that varies
            slots.append(_Slot.NUMBER)
            numbers.append(leaf)
        elif isinstance(leaf, float):
            slots.append(guard_scalar(leaf))
        elif leaf is None or isinstance(leaf, _CONSTANTS):
            slots.append(leaf)
        else:
            slots.append(_Slot.OBJECT)
            objects.append(id(leaf))
    token = _capture((structure, tuple(slots), tuple(objects)))
    outputs = _in_graph(token, tensors, numbers)
    return _returned(outputs, *getattr(_captured, token).results)


def _returned(outputs: Sequence[torch.Tensor], structure: trees.Structure, is_tensor: Sequence[bool]) -> Any:
    supply = iter(outputs)
    return trees.rebuild(structure, iter([next(supply) if flag else None for flag in is_tensor]))[0]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _capture(parts: tuple[trees.Structure, Sequence[Any], Sequence[int]]) -> str:
    """Dynamo hands over only constants. It holds each object whose id it gave, and guards on that id."""
    structure, slots, ids = parts
    objects = [ctypes.cast(number, ctypes.py_object).value for number in ids]
    if any(isinstance(each, VariableTracker) for each in objects):
        raise BindingError("a jit function, and any object that it is given, must be made outside the compiled code")
    references = (_Weak(each) if type(each).__weakrefoffset__ else each for each in objects)
    return _token_of(_Call(structure, [next(references) if slot is _Slot.OBJECT else slot for slot in slots]))


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _in_graph(token: str, tensors: Sequence[torch.Tensor], numbers: Sequence[Any]) -> Sequence[torch.Tensor]:
    return _apply(getattr(_captured, token), tensors, numbers)


def _apply(call: _Call, tensors: Sequence[torch.Tensor], numbers: Sequence[Any]) -> Sequence[torch.Tensor]:
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return tuple(_Differentiable.apply(call, numbers, *tensors))  # type: ignore[no-untyped-call]
    if not any(map(is_fake, tensors)):
        return tuple(call.run(tensors, numbers))
    forms, dims = _predicted(call, tensors, numbers)
    return tuple(torch.ops.hipgraph.jit(_token_of(call), tensors, numbers, forms, dims))


def _token_of(call: _Call) -> str:
    setattr(_captured, token := next(_tokens), call)
    return token


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, call: _Call, numbers: Sequence[Any], *tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        outputs = _apply(call, tensors, numbers)
        context.call, context.numbers = call, numbers
        context.save_for_backward(*tensors)
        context.set_materialize_grads(False)
        context.mark_non_differentiable(*(output for output in outputs if not output.is_floating_point()))
        return outputs

    @staticmethod
    def backward(context: Any, *cotangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        tensors, given = context.saved_tensors, [each for each in cotangents if each is not None]
        wanted = [index for index, is_needed in enumerate(context.needs_input_grad[2:]) if is_needed]
        gradients = {}
        if given:
            call = context.call.backward(wanted, [each is not None for each in cotangents])
            operands = [x.to(given[0].device) if x.requires_grad else x for x in tensors]
            found = zip(wanted, _apply(call, [*operands, *given], context.numbers), strict=True)
            gradients = {index: dx.reshape(tensors[index].shape).to(tensors[index].device) for index, dx in found}
        return None, None, *map(gradients.get, range(len(tensors)))


def _predicted(call: _Call, tensors: Sequence[torch.Tensor], numbers: Sequence[Any]) -> tuple[str, list[Any]]:
    """The type and order of axes of each result, as JSON, and all their dims in terms of the sizes that vary."""
    # Sizes that are equal now are taken to vary together, since the function may need them to.
    varying: dict[int, torch.SymInt] = {}
    for size in (*(dim for tensor in tensors for dim in tensor.shape), *numbers):
        if _varies(size):
            torch._check(varying.setdefault(_hint(size), size) == size)

    def traced_at(sizes: dynamic.Sizes) -> tuple[Any, list[Any]]:
        now = dict(zip(varying, sizes, strict=True))

        def at(size: Any) -> int:
            return now[_hint(size)] if was_varying[id(size)] else _hint(size)

        specs = [_spec(tensor, tuple(map(at, shape))) for tensor, shape in zip(tensors, shapes, strict=True)]
        function, args, kwargs = call.filled(specs, [*map(at, numbers)])
        traced = function._trace(args, kwargs)
        outputs = [traced.graph.outputs[pick] for pick in traced.picks if pick is not None]
        return (traced.results, tuple(pick is not None for pick in traced.picks)), outputs

    def dims_at(sizes: dynamic.Sizes) -> dynamic.Sizes | None:
        try:
            results, found = traced_at(sizes)
        except Exception:  # whatever the function raises for sizes that it does not take
            return None
        is_alike = results == call.results and [len(t.dims) for t in found] == [len(t.dims) for t in outputs]
        return tuple(dim for tensor in found for dim in tensor.dims) if is_alike else None

    shapes = [tuple(tensor.shape) for tensor in tensors]
    was_varying = {id(size): _varies(size) and _hint(size) in varying for shape in (*shapes, numbers) for size in shape}
    usual = tuple(varying)
    call.results, outputs = traced_at(usual)
    rules, fixed = dynamic.fit(usual, tuple(dim for tensor in outputs for dim in tensor.dims), dims_at)
    sizes = [int(size) if index in fixed else size for index, size in enumerate(varying.values())]
    forms = [(str(t.data_type), _order(t.strides)) for t in outputs]
    return json.dumps(forms), [rule(sizes) for rule in rules]


def _varies(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and not size.node.expr.is_number


def _hint(size: Any) -> int:
    """Its value in the call that is being compiled."""
    hint = size.node.hint if isinstance(size, torch.SymInt) else size
    if hint is None:
        raise BindingError("a jit function needs its arrays' dims, but these depend on data; call it outside the graph")
    return int(hint)


def _order(strides: Sequence[int]) -> list[int]:
    return sorted(range(len(strides)), key=lambda axis: -strides[axis])


def _spec(tensor: torch.Tensor, dims: layout.Dims) -> ArraySpec:
    strides = layout.dense_like(dims, tuple(map(_hint, tensor.stride())))
    location = Location("amd" if torch.version.hip else "nvidia", tensor.device.index) if tensor.is_cuda else HOST
    return ArraySpec(dims, strides, element_type(tensor.dtype), location)


def _layouts(forms: str, dims: Sequence[Any]) -> list[tuple[torch.dtype, layout.Dims, layout.Strides]]:
    supply = iter(dims)
    shaped = [(name, tuple(next(supply) for _ in order), order) for name, order in json.loads(forms)]
    return [(getattr(torch, name), shape, layout.dense(shape, order)) for name, shape, order in shaped]


_fixed_layouts = functools.lru_cache(1024)(_layouts)

# The results' forms are arguments, so that Inductor's cache on disk cannot mistake one function's call for another's.
torch.library.define(
    "hipgraph::jit", "(str token, Tensor[] tensors, SymInt[] numbers, str forms, SymInt[] dims) -> Tensor[]"
)


@torch.library.register_fake("hipgraph::jit")  # type: ignore[untyped-decorator]
def _fake(token: str, tensors: Sequence[torch.Tensor], numbers: Sequence[Any], forms: str, dims: Sequence[Any]) -> Any:
    leader = max(tensors, key=lambda tensor: tensor.is_cuda)
    return [leader.new_empty_strided(shape, strides, dtype=dtype) for dtype, shape, strides in _layouts(forms, dims)]


@torch.library.impl("hipgraph::jit", "default")
def _real(token: str, tensors: Sequence[torch.Tensor], numbers: Sequence[int], forms: str, dims: Sequence[int]) -> Any:
    outputs: list[torch.Tensor] = []
    call, promises = getattr(_captured, token), _fixed_layouts(forms, tuple(dims))
    for output, (dtype, shape, strides) in zip(call.run(tensors, numbers), promises, strict=True):
        if (output.dtype, output.shape) != (dtype, shape):
            raise BindingError(
                f"{call.filled(tensors, numbers)[0]!r} gave {output.dtype} {list(output.shape)}, where "
                f"other sizes led torch.compile to expect {dtype} {list(shape)}; compile with dynamic=False"
            )
        if output.stride() != strides or any(output is other for other in outputs):
            output = output.new_empty_strided(shape, strides).copy_(output)
        outputs.append(output)
    return outputs
