"""One test case, with the field names of hipSPARSELt's definitions."""

import math
from dataclasses import dataclass, fields
from typing import NamedTuple

from hipgraph import DataType

TYPES = {
    "f32_r": DataType.FLOAT,
    "f16_r": DataType.HALF,
    "bf16_r": DataType.BFLOAT16,
    "i8_r": DataType.INT8,
    "i32_r": DataType.INT32,
    "f8_r": DataType.FP8_E4M3,
    "bf8_r": DataType.FP8_E5M2,
    "f8_fnuz_r": DataType.FP8_E4M3_FNUZ,
    "bf8_fnuz_r": DataType.FP8_E5M2_FNUZ,
}
COMPUTE_TYPES = {"c_f16_r": DataType.HALF, "c_f32_r": DataType.FLOAT, "c_i32_r": DataType.INT32}
CHOICES = {
    **{f"{name}_type": TYPES for name in ("a", "b", "c", "d", "bias", "gate")},
    **{f"order{name}": ("C", "R") for name in "ABCD"},
    **{f"trans{name}": ("N", "T", "*") for name in "AB"},
    "compute_type": COMPUTE_TYPES,
    "activation_type": ("none", "abs", "clippedrelu", "gelu", "leakyrelu", "relu", "sigmoid", "tanh"),
    "initialization": ("rand_int", "trig_float", "hpl", "special"),
    "prune_algo": (0, 1),
}


class Matrix(NamedTuple):
    """A batch of matrices as the product sees them, after any transposition."""

    dims: tuple[int, int, int]
    strides: tuple[int, int, int]
    data_type: DataType
    is_valid: bool
    """Whether its leading dimension and batch stride keep its elements apart."""


@dataclass(frozen=True)
class Case:
    """A leading dimension or batch stride of None is the packed one."""

    function: str
    name: str = ""
    category: str = "nightly"
    M: int = 128
    N: int = 128
    K: int = 128
    batch_count: int = 1
    a_type: str = "f16_r"
    b_type: str = "f16_r"
    c_type: str = "f16_r"
    d_type: str = "f16_r"
    compute_type: str = "c_f32_r"
    sparse_b: bool = False
    prune_algo: int = 1
    transA: str = "*"
    transB: str = "*"
    orderA: str = "C"
    orderB: str = "C"
    orderC: str = "C"
    orderD: str = "C"
    lda: int | None = None
    ldb: int | None = None
    ldc: int | None = None
    ldd: int | None = None
    ldg: int | None = None
    stride_a: int | None = None
    stride_b: int | None = None
    stride_c: int | None = None
    stride_d: int | None = None
    stride_gate: int | None = None
    alpha: float = 1.0
    beta: float = 0.0
    alpha_vector_scaling: bool = False
    bias_vector: bool = False
    bias_stride: int = -1
    bias_type: str = "f32_r"
    activation_type: str = "none"
    activation_arg1: float = 0.0
    activation_arg2: float = 0.0
    gate_residual: bool = False
    gate_type: str | None = None
    inEqualOut: bool = False
    initialization: str = "rand_int"
    unit_check: bool = True
    norm_check: bool = False
    cold_iters: int = 2
    iters: int = 10

    def __str__(self) -> str:
        """Its name, function and every field that has not its default."""
        values = ((field.name, getattr(self, field.name), field.default) for field in fields(self)[2:])
        shown = [f"{name}={value}" for name, value, default in values if value != default or name in _ALWAYS_SHOWN]
        return " ".join([self.name, self.function, *shown])

    @property
    def operation(self) -> str:
        return self.function.removesuffix("_batched").removesuffix("_strided")

    @property
    def batches(self) -> int:
        return self.batch_count if self.function.endswith("_batched") else 1

    @property
    def a(self) -> Matrix:
        is_row_major = (self.orderA == "R") != (self.transA == "T")
        return self._matrix(self.M, self.K, is_row_major, self.lda, self.stride_a, self.a_type)

    @property
    def b(self) -> Matrix:
        is_row_major = (self.orderB == "R") != (self.transB == "T")
        return self._matrix(self.K, self.N, is_row_major, self.ldb, self.stride_b, self.b_type)

    @property
    def c(self) -> Matrix:
        return self._matrix(self.M, self.N, self.orderC == "R", self.ldc, self.stride_c, self.c_type)

    @property
    def d(self) -> Matrix:
        return self._matrix(self.M, self.N, self.orderD == "R", self.ldd, self.stride_d, self.d_type)

    @property
    def gate(self) -> Matrix:
        data_type = self.gate_type or self.d_type
        return self._matrix(self.M, self.N, self.orderD == "R", self.ldg, self.stride_gate, data_type)

    @property
    def bias(self) -> Matrix:
        stride = None if self.bias_stride == -1 else self.bias_stride
        return self._matrix(self.M, 1, False, None, stride, self.bias_type)

    @property
    def alpha_vector(self) -> Matrix:
        return self._matrix(self.M, 1, False, None, 0, "f32_r")

    @property
    def reads_product(self) -> bool:
        """As in BLAS, a scale of 0 does not read its operands. NaN stands for 0, with NaN in those operands."""
        return self.alpha_vector_scaling or not (self.alpha == 0 or math.isnan(self.alpha))

    @property
    def reads_c(self) -> bool:
        return not (self.beta == 0 or math.isnan(self.beta))

    @property
    def why_not_applicable(self) -> str | None:
        """Set for a case that only tests hipSPARSELt's C interface."""
        if self.function.endswith("_bad_arg") or self.function.startswith("aux_"):
            return "it tests hipSPARSELt's handles and pointers"
        used = [*"abcd", *["gate"] * self.gate_residual, *["bias"] * self.bias_vector]
        faults = {
            "a transpose of '*'": "*" in (self.transA, self.transB),
            "a K that is not a multiple of 4": self.K % 4,
            **{f"an invalid size, ld or stride of {role}": not getattr(self, role).is_valid for role in used},
            "one D for several batches": self.batches > 1 and self.d.strides[0] == 0,
            "C as a D of another layout or type": self.inEqualOut and self.c != self.d,
        }
        return next((f"it tests hipSPARSELt's status for {fault}" for fault in faults if faults[fault]), None)

    def _matrix(
        self, rows: int, columns: int, is_row_major: bool, ld: int | None, stride: int | None, data_type: str
    ) -> Matrix:
        lines, extent = (rows, columns) if is_row_major else (columns, rows)
        ld = extent if ld is None else ld
        stride = lines * ld if stride is None or self.batches == 1 else stride
        dims = (self.batches, rows, columns)
        is_valid = min(dims) > 0 and ld >= extent and (stride == 0 or stride >= lines * ld)
        return Matrix(dims, (stride, ld, 1) if is_row_major else (stride, 1, ld), TYPES[data_type], is_valid)


_ALWAYS_SHOWN = ("category", "M", "N", "K", "a_type", "d_type")
