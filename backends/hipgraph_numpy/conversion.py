"""Conversion between element types, by the rules in docs/numerics.md."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from hipgraph.data_types import DataType, as_data_type, holds

Array: TypeAlias = NDArray[Any]

_FLOAT64_INTEGERS = 1 << 53


def convert(array: Array, data_type: DataType) -> Array:
    """`array` itself if it has that type already."""
    if array.dtype == data_type.numpy:
        return array
    source = as_data_type(array.dtype)
    if data_type is DataType.BOOLEAN:
        return np.asarray(array != 0)
    if data_type.is_integer and source.is_floating:
        return _round_to_integer(array, data_type.numpy)
    if data_type is DataType.BFLOAT16 and not holds(DataType.FLOAT, source):
        # ml_dtypes goes through float32, which would round twice.
        array = _float32_rounded_to_odd(_float64_rounded_to_odd(array))
    return array.astype(data_type.numpy)


def _round_to_integer(array: Array, dtype: np.dtype[Any]) -> Array:
    limits = np.iinfo(dtype)
    whole = np.rint(array, dtype=np.float64)
    # float64 does not hold the largest int64, so the upper limit is applied after the cast.
    is_too_large = whole >= float(limits.max + 1)
    result = np.where(is_too_large | np.isnan(whole), 0, np.maximum(whole, limits.min)).astype(dtype)
    result[is_too_large] = limits.max
    return result


def _float64_rounded_to_odd(array: Array) -> Array:
    """Rounding to odd keeps a trace of the lost bits, so that a later rounding to fewer bits is still correct."""
    if array.dtype == np.int64:
        lost = array & 0x7FF
        is_inexact = (lost != 0) & ((array > _FLOAT64_INTEGERS) | (array < -_FLOAT64_INTEGERS))
        array = np.where(is_inexact, (array - lost) | 0x800, array)
    return array.astype(np.float64, copy=False)


def _float32_rounded_to_odd(array: Array) -> Array:
    nearest = array.astype(np.float32)
    is_inexact, went_outward = nearest != array, np.abs(nearest) > np.abs(array)
    bits = nearest.view(np.uint32)
    bits -= went_outward
    bits |= is_inexact
    return nearest
