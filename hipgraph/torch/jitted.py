"""Jit functions in PyTorch's autograd, and under `torch.compile`, which sees each call as the op `hipgraph::jit`."""

from __future__ import annotations

import ctypes
import dataclasses
import enum
import functools
import itertools
import types
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch._dynamo.variables import VariableTracker
from torch._subclasses.fake_tensor import is_fake
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.utils.dlpack import from_dlpack

from hipgraph.errors import BindingError
from hipgraph.torch.jitted_shapes import Results, layouts, like, predict
from hipgraph.tracing import trees
from hipgraph.tracing.jit import Jit
from hipgraph.tracing.trace import ArraySpec, Trace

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
    results: Results = ((), ())
    gradients_of: Sequence[int] = ()
    """In a backward pass, the tensors that the results are like."""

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

    def trace(self, specs: Sequence[ArraySpec], numbers: Sequence[int]) -> Trace:
        function, args, kwargs = self.filled(specs, numbers)
        traced: Trace = function._trace(args, kwargs)
        return traced

    def backward(self, wanted: Sequence[int], has_cotangent: Sequence[bool]) -> _Call:
        """Its tensors are this call's, and then the cotangents."""
        function: Any = self.leaves[0]() if type(self.leaves[0]) is _Weak else self.leaves[0]
        forward = trees.rebuild(self.structure, iter(self.leaves))
        cotangents = [_Slot.TENSOR if has else None for has in has_cotangent]
        leaves: list[Any] = []
        structure = trees.flatten([_Weak(function._gradients), (forward, wanted, cotangents), {}], leaves)
        return _Call(structure, leaves, gradients_of=wanted)


_captured = types.SimpleNamespace()
"""The calls in compiled code, each under its token. Dynamo guards on only the attributes that it reads."""
_tokens = map("call{}".format, itertools.count())


def differentiable_call(function: Jit, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    leaves: list[Any] = []
    structure = trees.flatten([function, args, kwargs], leaves)
    values = [_as_tensor(leaf) for leaf in leaves]
    call = _Call(structure, [_Slot.TENSOR if isinstance(value, torch.Tensor) else value for value in values])
    outputs = _apply(call, [value for value in values if isinstance(value, torch.Tensor)], [])
    return _returned(outputs, *call.results)


def refuse_unseen_call(function: Jit, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """These two follow only PyTorch's own ops, so they would give wrong numbers and no error."""
    leaves: list[Any] = []
    trees.flatten([args, kwargs], leaves)
    for tensor in (leaf for leaf in leaves if isinstance(leaf, torch.Tensor)):
        if torch._C._is_tracing():
            raise BindingError(f"torch.jit.trace cannot record {function!r}; use torch.compile")
        if torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None:  # type: ignore[no-untyped-call]
            raise BindingError(f"{function!r} has no forward-mode derivative; use backward() or torch.autograd.grad")


def _as_tensor(leaf: Any) -> Any:
    """Another library's array as PyTorch's, which can be neither read-only nor reversed."""
    if isinstance(leaf, torch.Tensor) or not hasattr(type(leaf), "__dlpack__"):
        return leaf
    return from_dlpack(leaf.copy() if isinstance(leaf, np.ndarray) else leaf)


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
    if call.gradients_of:
        forms, dims = like([tensors[index] for index in call.gradients_of])
    else:
        call.results, forms, dims = predict(call.trace, tensors, numbers)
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


_fixed_layouts = functools.lru_cache(1024)(layouts)

# The results' forms are arguments, so that Inductor's cache on disk cannot mistake one function's call for another's.
torch.library.define(
    "hipgraph::jit", "(str token, Tensor[] tensors, SymInt[] numbers, str forms, SymInt[] dims) -> Tensor[]"
)


@torch.library.register_fake("hipgraph::jit")  # type: ignore[untyped-decorator]
def _fake(token: str, tensors: Sequence[torch.Tensor], numbers: Sequence[Any], forms: str, dims: Sequence[Any]) -> Any:
    leader = max(tensors, key=lambda tensor: tensor.is_cuda)
    return [leader.new_empty_strided(shape, strides, dtype=dtype) for dtype, shape, strides in layouts(forms, dims)]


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
