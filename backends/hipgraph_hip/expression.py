"""Writing a group's pointwise work as the struct `Expression`, which every kernel family runs on its patches.

Only positions and types reach the source. Names from the graph never do, and sizes and strides are arguments.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from hipgraph.data_types import DataType
from hipgraph.ops import Pointwise, PointwiseMode
from hipgraph_hip.arguments import Arguments
from hipgraph_hip.fusion.group import Access, Apply, Coordinate, Group, Load, Product, Scalar, Store, Value
from hipgraph_hip.schedule.space import Space

C_TYPES = {
    DataType.DOUBLE: "double",
    DataType.FLOAT: "float",
    DataType.HALF: "f16",
    DataType.BFLOAT16: "bf16",
    DataType.INT8: "i8",
    DataType.UINT8: "u8",
    DataType.INT32: "int",
    DataType.INT64: "i64",
    DataType.BOOLEAN: "boolean",
}

_TEMPLATE = """\
template <int ROWS, int COLUMNS>
struct Expression {{
{members}
  DEVICE void load(const Arguments& args, const Point& at) {{
{loads}  }}

  DEVICE void finish({parameters}) const {{
{results}    UNROLL for (int i = 0; i < ROWS * COLUMNS; ++i) {{
{steps}    }}
{stores}  }}
}};"""


def value_type(data_type: DataType) -> str:
    """`Value<T>` of types.hip."""
    return C_TYPES[data_type] if data_type.size == 8 else "float" if data_type.is_floating else "int"


def write_expression(
    group: Group, space: Space, patch: tuple[int, int], arguments: Arguments, staged: Sequence[Access] | None = None
) -> str:
    """The source, with what it needs added to `arguments`.

    `staged` is for a kernel that moves those arrays itself, and hands over a pair of elements of each.
    """
    writer = _Writer(space, patch, arguments, staged or ())
    for value in group.values:
        writer.compute(value)
    if staged is not None:
        writer.stores.append("if (is_inside) {")
    for number, store in enumerate(group.stores):
        writer.store(f"out{number}", store)
    parameters = ["const Arguments& args", "const Point& at"]
    if group.product:
        parameters.append("const Accumulator* product")
    if staged is not None:
        parameters += ["bool is_inside", "u32* staged"]
        writer.stores[1:] = [*(f"  {line}" for line in writer.stores[1:]), "}", *writer.handed_over]
    return _TEMPLATE.format(
        members=_lines(writer.members, 2),
        loads=_lines(writer.loads, 4),
        parameters=", ".join(parameters),
        results=_lines(writer.results, 4),
        steps=_lines(writer.steps, 6),
        stores=_lines(writer.stores, 4),
    )


@dataclass
class _Writer:
    space: Space
    patch: tuple[int, int]
    arguments: Arguments
    staged: Sequence[Access]
    members: list[str] = field(default_factory=list)
    loads: list[str] = field(default_factory=list)
    results: list[str] = field(default_factory=list)
    steps: list[str] = field(default_factory=list)
    stores: list[str] = field(default_factory=list)
    handed_over: list[str] = field(default_factory=list)
    _names: dict[Value, str] = field(default_factory=dict)
    _stride_fields: dict[tuple[int, ...], str] = field(default_factory=dict)

    def compute(self, value: Value) -> None:
        name = self._names[value] = f"v{len(self._names)}"
        self.steps.append(f"const {value_type(value.data_type)} {name} = {self._formula(value)};")

    def store(self, name: str, store: Store) -> None:
        c_type = C_TYPES[store.data_type]
        self.results.append(f"{value_type(store.data_type)} {name}[ROWS * COLUMNS];")
        self.steps.append(f"{name}[i] = {self._names[store.value]};")
        if store in self.staged:
            self.handed_over.append(f"staged[{self.staged.index(store)}] = pair_of<{c_type}>({name}[0], {name}[1]);")
            return
        self.arguments.add(name, f"{c_type}*", store.array.buffer)
        strides = zip(self.space.strides(store), self.space.extents, strict=True)
        lacking = _mask([stride == 0 and extent > 1 for stride, extent in strides])
        call = f"template store<{lacking}>(args.{name}, {self._strides(store)}, at, {name})"
        self.stores.append(f"{self._patch_type(store)}::{call};")

    def _formula(self, value: Value) -> str:
        c_type = C_TYPES[value.data_type]
        match value:
            case Load() if value in self.staged:
                return f"Run<{c_type}, 2>{{{{staged[{self.staged.index(value)}]}}}}[i]"
            case Load():
                name = f"in{len(self.members)}"
                self.arguments.add(name, f"const {c_type}*", value.array.buffer)
                self.members.append(f"{self._patch_type(value)} {name};")
                self.loads.append(f"{name}.load(args.{name}, {self._strides(value)}, at);")
                return f"{name}[i]"
            case Scalar(tensor):
                name = f"scalar_{self._names[value]}"
                content = tensor if tensor.is_runtime_scalar or tensor.value is None else tensor.value
                self.arguments.add(name, value_type(tensor.data_type), content)
                return f"args.{name}"
            case Coordinate():
                return f"offset_of<{self._moving(value)}>({self._strides(value)}, at, i / COLUMNS, i % COLUMNS)"
            case Product(node):
                return f"convert<{c_type}>({C_TYPES[node.arithmetic_type]}(product[i]))"
            case Apply():
                return f"convert<{c_type}>({self._call(value)})"

    def _call(self, value: Apply) -> str:
        op, arithmetic = value.node.op, value.node.arithmetic_type
        assert isinstance(op, Pointwise)
        operands = [self._operand(operand, arithmetic) for operand in value.operands]
        if op.mode is PointwiseMode.BINARY_SELECT:
            operands[2] = self._operand(value.operands[2], value.operands[2].data_type)
        parameters = [_literal(parameter, arithmetic) for parameter in op.arguments]
        return f"op::{op.mode}({', '.join(operands + parameters)})"

    def _operand(self, value: Value, wanted: DataType) -> str:
        text = self._names[value]
        if isinstance(value, Apply | Product) and value.data_type in (DataType.HALF, DataType.BFLOAT16):
            text = f"rounded<{C_TYPES[value.data_type]}>({text})"
        return text if value_type(wanted) == value_type(value.data_type) else f"{value_type(wanted)}({text})"

    def _patch_type(self, access: Access) -> str:
        rows, columns = self.patch
        if columns > 1 and self.space.has_runs(access, -1, columns):
            lay = "BY_ROWS"
        elif rows > 1 and self.space.has_runs(access, -2, rows):
            lay = "BY_COLUMNS"
        else:
            lay = "SCATTERED"
        return f"Patch<{C_TYPES[access.data_type]}, ROWS, COLUMNS, Lay::{lay}, {self._moving(access)}>"

    def _moving(self, strided: Access | Coordinate) -> str:
        return _mask([stride != 0 for stride in self.space.strides(strided)])

    def _strides(self, strided: Access | Coordinate) -> str:
        """Arrays of one layout share a field, and with it their index arithmetic."""
        strides = self.space.strides(strided)
        if strides not in self._stride_fields:
            self._stride_fields[strides] = f"strides{len(self._stride_fields)}"
            self.arguments.add(self._stride_fields[strides], "Index", strides)
        return f"args.{self._stride_fields[strides]}"


def _literal(value: float, data_type: DataType) -> str:
    c_type = C_TYPES[data_type]
    if data_type.is_integer:
        limits = np.iinfo(data_type.numpy)
        whole = int(min(max(value, limits.min), limits.max))
        # C has no literal for the lowest value.
        return f"{c_type}({whole + 1} - 1)" if whole == limits.min else f"{c_type}({whole})"
    return f"{c_type}({'-' * (value < 0)}infinity())" if math.isinf(value) else f"{c_type}({value!r})"


def _mask(flags: Sequence[bool]) -> str:
    return "0b" + "".join(str(int(flag)) for flag in reversed(flags))


def _lines(lines: Sequence[str], indent: int) -> str:
    return "".join(f"{' ' * indent}{line}\n" for line in lines)
