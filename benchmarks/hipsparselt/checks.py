"""hipSPARSELt's own comparisons of a result with the expected one."""

import numpy as np

from benchmarks.hipsparselt.operands import Array
from hipgraph import DataType

_UNIT_TOLERANCES = {DataType.HALF: 0.01, DataType.BFLOAT16: 0.1}
_FLOAT_ULPS = 4
_NORM_TOLERANCES = {
    DataType.FLOAT: 1e-5,
    DataType.INT32: 1e-4,
    DataType.HALF: 0.01,
    DataType.INT8: 0.01,
    DataType.BFLOAT16: 0.1,
    DataType.FP8_E4M3: 0.125,
    DataType.FP8_E4M3_FNUZ: 0.125,
    DataType.FP8_E5M2: 0.25,
    DataType.FP8_E5M2_FNUZ: 0.25,
}


class Failure(Exception):
    """A case gave a wrong result."""


def require(is_right: Array, what: str, found: Array, expected: Array) -> None:
    if not is_right.all():
        index = np.unravel_index(is_right.argmin(), is_right.shape)
        raise Failure(
            f"{what}: {np.count_nonzero(~is_right):,} of {is_right.size:,} are wrong; "
            f"the first, at {list(map(int, index))}, is {found[index]}, expected {expected[index]}"
        )


def require_equal(what: str, found: Array, expected: Array) -> None:
    if found.shape != expected.shape:
        raise Failure(f"{what}: dims {list(found.shape)}, expected {list(expected.shape)}")
    require(found == expected, what, found, expected)


def unit_check(found: Array, expected: Array, data_type: DataType) -> None:
    if not data_type.is_floating:
        require_equal("unit check", found, expected)
        return
    a, b = found.astype(np.float32), expected.astype(np.float32)
    with np.errstate(invalid="ignore", over="ignore"):
        if data_type in _UNIT_TOLERANCES:
            is_close = np.abs(a - b) / (np.abs(a) + np.abs(b) + 1) < _UNIT_TOLERANCES[data_type]
        else:
            is_close = np.abs(a - b) <= _FLOAT_ULPS * np.spacing(np.abs(b))
    require(np.where(np.isnan(b), np.isnan(a), is_close | (a == b)), "unit check", a, b)


def norm_check(found: Array, expected: Array, data_type: DataType) -> None:
    a, b = found.astype(np.float64), expected.astype(np.float64)
    errors, sizes = (np.linalg.norm(x, axis=(1, 2)) for x in (a - b, b))
    error = (errors / np.maximum(sizes, np.finfo(np.float32).tiny)).sum()
    if not error < _NORM_TOLERANCES[data_type]:
        raise Failure(f"norm check: the relative error is {error:.3g}, allowed {_NORM_TOLERANCES[data_type]}")
