"""The definition of each reduction mode and of the running sum, for arrays in the type of the arithmetic."""

import math
from typing import TypeAlias

import numpy as np

from hipgraph.ops import ReductionMode as Mode
from hipgraph_numpy.conversion import Array

Axes: TypeAlias = tuple[int, ...]

# NumPy's own pairwise sum adds runs of about this many terms one by one.
_SHORT_SUM = 16


def reduce(mode: Mode, x: Array, axes: Axes) -> Array:
    """The reduced axes stay, with size 1."""
    match mode:
        case Mode.ADD:
            return total(x, axes)
        case Mode.AVG:
            return mean(x, axes)
        case Mode.NORM1:
            return total(np.abs(x), axes)
        case Mode.NORM2:
            return np.asarray(np.sqrt(total(np.square(x), axes)))
        case Mode.MAX_OP:
            return np.asarray(x.max(axes, keepdims=True))
        case Mode.MIN_OP:
            return np.asarray(x.min(axes, keepdims=True))
        case Mode.AMAX:
            return np.asarray(np.abs(x).max(axes, keepdims=True))
        case Mode.MUL:
            return np.asarray(x.prod(axes, _widest(x), keepdims=True), x.dtype)
        case Mode.MUL_NO_ZEROS:
            return reduce(Mode.MUL, np.where(x == 0, 1, x), axes)


def total(x: Array, axes: Axes) -> Array:
    # NumPy sums pairwise only along contiguous memory. Elsewhere float32 would lose digits term by term.
    is_accurate = term_count(x, axes) <= _SHORT_SUM or _is_contiguous_along(x, axes)
    return np.asarray(x.sum(axes, x.dtype if is_accurate else _widest(x), keepdims=True), x.dtype)


def mean(x: Array, axes: Axes) -> Array:
    return total(x, axes) / term_count(x, axes)


def cumsum(x: Array, axis: int) -> Array:
    return np.cumsum(x, axis, _widest(x)).astype(x.dtype, copy=False)


def term_count(x: Array, axes: Axes) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def _widest(x: Array) -> np.dtype[np.generic]:
    """Integers keep their type, in which they wrap."""
    return np.dtype(np.float64) if x.dtype.kind == "f" else x.dtype


def _is_contiguous_along(x: Array, axes: Axes) -> bool:
    """Whether the terms of each sum lie side by side, and no other axis is one that NumPy would run along instead."""
    first_sum = x[tuple(slice(None) if axis in axes else 0 for axis in range(x.ndim))]
    others = (abs(x.strides[axis]) for axis in range(x.ndim) if axis not in axes and x.shape[axis] > 1)
    return (first_sum.flags.c_contiguous or first_sum.flags.f_contiguous) and all(s > x.itemsize for s in others)
