"""The one definition of "agrees with the reference". docs/numerics.md has it in prose.

The reference backend works out, for each element of each output, the range of values that the numerics
contract allows. A result agrees if every element lies in its range. Where ranges are wide that says
little, which `report` points out.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from hipgraph.backend import Backend, load_backend
from hipgraph.data_types import Number
from hipgraph.device import HOST
from hipgraph.errors import BindingError
from hipgraph.program import Program
from hipgraph.running.checks import check_array
from hipgraph.running.runner import host_elements
from hipgraph.tensor import Tensor

if TYPE_CHECKING:
    from hipgraph.graph import Graph

# Sixteen terms dropped from a sum of 1024 move it by an eighth of its size. Much wider ranges would pass that.
_WIDE_RANGE = 0.2
_WIDE_SHARE = 0.1


@dataclass(frozen=True)
class Bounds:
    """What each element of a tensor may be: any value from `low` to `high`, or NaN where `may_be_nan`.

    Where it can be nothing but NaN, both bounds are NaN.
    """

    low: NDArray[Any]
    high: NDArray[Any]
    may_be_nan: NDArray[np.bool_]

    @classmethod
    def exactly(cls, values: NDArray[Any]) -> Self:
        return cls(values, values, np.broadcast_to(False, values.shape))

    @property
    def is_exact(self) -> bool:
        """Whether every backend must give these very values, down to the sign of a zero."""
        return self.low is self.high

    def rearranged(self, view: Callable[[NDArray[Any]], NDArray[Any]]) -> Bounds:
        low = view(self.low)
        return Bounds(low, low if self.is_exact else view(self.high), view(self.may_be_nan))

    def contain(self, values: NDArray[Any]) -> NDArray[np.bool_]:
        with np.errstate(invalid="ignore"):
            is_allowed_nan = np.isnan(values) & (self.may_be_nan | np.isnan(self.low))
            return np.asarray(((self.low <= values) & (values <= self.high)) | is_allowed_nan)


class Oracle(Backend):
    """What the `reference` backend offers beyond any other."""

    @abstractmethod
    def bounds(self, program: Program, inputs: Sequence[NDArray[Any]], *, tf32: bool) -> list[Bounds]:
        """The bounds of each output, in its dims and type. `inputs` are as `HostExecutable.run` takes them."""


@dataclass(frozen=True)
class Mismatch:
    """An output with `count` elements out of bounds, and the worst of them."""

    tensor: Tensor
    count: int
    index: tuple[int, ...]
    got: Number
    expected: Number
    low: Number
    high: Number

    @classmethod
    def of(
        cls, tensor: Tensor, result: NDArray[Any], expected: NDArray[Any], bounds: Bounds, failed: NDArray[np.bool_]
    ) -> Self:
        with np.errstate(all="ignore"):
            errors = np.abs(result[failed].astype(np.float64) - expected[failed].astype(np.float64))
        worst = np.flatnonzero(failed)[np.argmax(errors)]  # NaN counts as the largest
        index = tuple(map(int, np.unravel_index(worst, tensor.dims)))
        values = (array.item(index) for array in (result, expected, bounds.low, bounds.high))
        return cls(tensor, len(errors), index, *values)

    def __str__(self) -> str:
        allowed = f"{self.low} to {self.high}" if self.low < self.high else f"only {self.low}"
        return (
            f"{self.tensor.label}: {self.count:,} of {self.tensor.element_count:,} elements disagree; "
            f"the worst, at {list(self.index)}, is {self.got}, expected {self.expected}, allowed {allowed}"
        )


@dataclass(frozen=True)
class WeakCheck:
    """An output with `count` elements whose ranges are so wide that wrong values would agree."""

    tensor: Tensor
    count: int

    def __str__(self) -> str:
        return (
            f"{self.tensor.label}: {self.count:,} of {self.tensor.element_count:,} elements "
            f"may be off by more than {_WIDE_RANGE:.0%} and still agree"
        )


@dataclass(frozen=True)
class Report:
    mismatches: list[Mismatch]
    weak_checks: list[WeakCheck]
    bounds: list[Bounds] = field(default_factory=list, compare=False, repr=False)
    """Of each output."""


def check(graph: Graph, inputs: Sequence[Any], outputs: Sequence[Any], *, tf32: bool = False) -> list[Mismatch]:
    """One mismatch for each output that does not agree with the reference; none if all do.

    `inputs` and `outputs` are host arrays, or numbers for runtime scalars, in the order of `graph.inputs`
    and `graph.outputs`. `tf32` is what the plan was compiled with.
    """
    results = _host_arrays(graph.outputs, outputs, "outputs")
    return _mismatches(graph, inputs, results, allowed(graph, inputs, tf32=tf32))


def report(graph: Graph, inputs: Sequence[Any], outputs: Sequence[Any], *, tf32: bool = False) -> Report:
    """What `check` finds, and the outputs about which it says little."""
    results = _host_arrays(graph.outputs, outputs, "outputs")
    bounds = allowed(graph, inputs, tf32=tf32)
    wide = map(WeakCheck, graph.outputs, map(_wide_count, _expected(graph, inputs), bounds))
    weak_checks = [weak for weak in wide if weak.count > _WIDE_SHARE * weak.tensor.element_count]
    return Report(_mismatches(graph, inputs, results, bounds), weak_checks, bounds)


def allowed(graph: Graph, inputs: Sequence[Any], *, tf32: bool = False) -> list[Bounds]:
    """The bounds that `check` holds each output to."""
    oracle = load_backend("reference")
    assert isinstance(oracle, Oracle)
    return oracle.bounds(graph._program, _host_arrays(graph.inputs, inputs, "inputs"), tf32=tf32)


def _host_arrays(tensors: Sequence[Tensor], values: Sequence[Any], role: str) -> list[NDArray[Any]]:
    if len(values) != len(tensors):
        raise BindingError(f"the graph has {len(tensors)} {role}, got {len(values)}")
    return list(map(_host_array, tensors, values))


def _host_array(tensor: Tensor, value: Any) -> NDArray[Any]:
    if not tensor.is_runtime_scalar:
        check_array(tensor, value, HOST)
    return host_elements(tensor, value)


def _expected(graph: Graph, inputs: Sequence[Any]) -> list[NDArray[Any]]:
    expected = [np.empty(tensor.dims, tensor.data_type.numpy) for tensor in graph.outputs]
    arrays = zip((*graph.inputs, *graph.outputs), (*inputs, *expected), strict=True)
    graph.compile("reference").execute(dict(arrays))
    return expected


def _wide_count(expected: NDArray[Any], bounds: Bounds) -> int:
    """A range is measured against its element, or against a typical one if that is larger, since sums cancel."""
    with np.errstate(all="ignore"):
        value, low, high = (array.astype(np.float64) for array in (expected, bounds.low, bounds.high))
        sizes = np.where(np.isfinite(value), np.abs(value), 0)
        typical = np.median(sizes[sizes > 0]) if sizes.any() else 0
        return int(np.count_nonzero(high / 2 - low / 2 > _WIDE_RANGE * np.maximum(sizes, typical)))


def _mismatches(
    graph: Graph, inputs: Sequence[Any], results: Sequence[NDArray[Any]], bounds: Sequence[Bounds]
) -> list[Mismatch]:
    failures = [~limits.contain(result) for limits, result in zip(bounds, results, strict=True)]
    if not any(failed.any() for failed in failures):
        return []
    by_output = zip(graph.outputs, results, _expected(graph, inputs), bounds, failures, strict=True)
    return [Mismatch.of(*output) for output in by_output if output[-1].any()]
