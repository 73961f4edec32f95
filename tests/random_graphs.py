"""The seeded generator of random graphs on which every backend is compared with the reference.

    case = random_case(seed)
    check_case(case, case.graph.compile(backend), place)

A case is a graph, values for its inputs, and where in memory each array lies. `place` says where that memory is.
"""

import math
import random
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

import hipgraph as hg
from hipgraph import DataType, Tensor, agreement, layout
from hipgraph import PointwiseMode as Mode

FLOATS = (DataType.FLOAT, DataType.HALF, DataType.BFLOAT16, DataType.DOUBLE)
INTEGERS = (DataType.INT8, DataType.UINT8, DataType.INT32, DataType.INT64)

GUARD_BYTES = 256
OUTPUT_POISON = 0x7B  # far from any likely result, in every type
INPUT_PADDING = 0xFF  # NaN in every floating type


class Place(Protocol):
    """Where the arrays of a case live. Each array has a buffer of its own."""

    def upload(self, memory: np.ndarray) -> Any:
        """A new buffer, aligned to at least 16 bytes, with a copy of the one-dimensional uint8 `memory`."""

    def view(self, buffer: Any, offset: int, dims: tuple, strides: tuple, data_type: DataType) -> Any:
        """An array that a plan takes. `offset` counts bytes, in whole elements. `strides` count elements, from 0 up."""

    def download(self, buffer: Any) -> np.ndarray:
        """The buffer's bytes, once all work on it is done."""


class Host:
    def upload(self, memory):
        return memory.copy()

    def view(self, buffer, offset, dims, strides, data_type):
        return np.ndarray(dims, data_type.numpy, buffer, offset, [stride * data_type.size for stride in strides])

    def download(self, buffer):
        return buffer


HOST = Host()


@dataclass(frozen=True)
class Storage:
    """How an array really lies in its buffer, between guard bytes."""

    tensor: Tensor
    strides: tuple[int, ...]
    misalignment: int
    """In elements."""

    def memory(self, fill: int) -> np.ndarray:
        elements = self.misalignment + layout.span(self.tensor.dims, self.strides)
        return np.full(2 * GUARD_BYTES + elements * self.tensor.data_type.size, fill, np.uint8)

    def view(self, buffer: Any, place: Place = HOST) -> Any:
        offset = GUARD_BYTES + self.misalignment * self.tensor.data_type.size
        return place.view(buffer, offset, self.tensor.dims, self.strides, self.tensor.data_type)


@dataclass(frozen=True)
class Case:
    seed: int
    graph: hg.Graph
    inputs: list[Any]
    """An array or a number for each of `graph.inputs`."""
    storage: dict[Tensor, Storage]
    in_place: dict[Tensor, Tensor]
    """The outputs that are written over an input, each with that input."""

    def __str__(self) -> str:
        lines = [f"random case {self.seed}"]
        for node in self.graph.nodes:
            operands = ", ".join(repr(x.value if x.is_constant else x) for x in node.operands)
            lines.append(f"  {node.result!r} = {node.op.title}({operands}) {node.op.parameters or ''}")
        for tensor, storage in self.storage.items():
            over = f", over {self.in_place[tensor].label}" if tensor in self.in_place else ""
            lines.append(
                f"  {tensor!r}: strides {storage.strides}, declared {tensor.strides}, +{storage.misalignment}{over}"
            )
        return "\n".join(lines)


def random_case(seed: int, *, scale: int = 1) -> Case:
    """Matrix dims go up to about 48 times `scale`, so from 8 on they span several tiles of 128 or 256."""
    return _Generator(seed, scale).case()


def check_case(case: Case, plan: hg.Plan, place: Place = HOST, *, tf32: bool = False) -> list[np.ndarray]:
    """Runs `plan` and returns its outputs. Asserts that they agree with the reference and that nothing else changed."""
    graph, arrays, memories = case.graph, {}, {}
    for tensor, value in zip(graph.inputs, case.inputs, strict=True):
        if tensor.is_runtime_scalar:
            arrays[tensor] = value
        else:
            memories[tensor] = case.storage[tensor].memory(INPUT_PADDING)
            case.storage[tensor].view(memories[tensor])[...] = value
    memories |= {t: case.storage[t].memory(OUTPUT_POISON) for t in graph.outputs if t not in case.in_place}
    buffers = {tensor: place.upload(memory) for tensor, memory in memories.items()}
    for tensor, storage in case.storage.items():
        arrays[tensor] = storage.view(buffers[case.in_place.get(tensor, tensor)], place)

    plan.execute(arrays)

    found = {tensor: place.download(buffer) for tensor, buffer in buffers.items()}
    outputs = []
    for tensor in graph.outputs:
        storage, owner = case.storage[tensor], case.in_place.get(tensor, tensor)
        outputs.append(storage.view(found[owner]))
        # With the output's own bytes carried over, the rest of the buffer must be as it was.
        bits = f"u{tensor.data_type.size}"
        storage.view(memories[owner]).view(bits)[...] = outputs[-1].view(bits)
        if tensor.data_type is DataType.BOOLEAN:
            assert outputs[-1].view(bits).max() <= 1, f"{tensor.label} has bytes other than 0 and 1\n{case}"
    for tensor, memory in memories.items():
        changed = np.flatnonzero(found[tensor] != memory) - GUARD_BYTES
        assert not changed.size, f"the buffer of {tensor.label} was overwritten at bytes {changed[:8]}\n{case}"
    mismatches = agreement.check(graph, case.inputs, outputs, tf32=tf32)
    assert not mismatches, "\n".join(map(str, [*mismatches, case]))
    return outputs


@dataclass(frozen=True)
class _Value:
    """A tensor, with what the generator must know to keep values in a useful range and to overwrite inputs legally."""

    tensor: Tensor
    size: float
    """Roughly the magnitude of its elements."""
    aligned: frozenset[Tensor] = frozenset()
    """The inputs that it depends on element by element."""
    mixed: frozenset[Tensor] = frozenset()
    """The inputs that it depends on in any other way."""

    @property
    def dims(self) -> tuple[int, ...]:
        return self.tensor.dims

    @property
    def data_type(self) -> DataType:
        return self.tensor.data_type


_POSITIVE_DOMAIN = {Mode.LOG, Mode.SQRT, Mode.RSQRT, Mode.RECIPROCAL}
_COMMON_MODES = (Mode.ADD, Mode.ADD, Mode.MUL, Mode.SUB, Mode.RELU_FWD, Mode.IDENTITY)
_PARAMETERS = {
    "relu_lower_clip": (-1.0, -0.25, 0.5, 1.0, -math.inf),
    "relu_upper_clip": (0.75, 2.0, 6.0),
    "relu_lower_clip_slope": (0.01, 0.5, 2.0, -1.0),
    "swish_beta": (0.5, 1.702, -1.0),
    "elu_alpha": (0.5, 1.673, -1.0),
    "softplus_beta": (0.5, 10.0, -2.0),
}


class _Generator:
    def __init__(self, seed: int, scale: int) -> None:
        self.seed, self.scale = seed, scale
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.has_matmul = self.chance(0.6)
        # In the order of FLOATS, INTEGERS.
        weights = (10, 30, 42, 3, 9, 2, 2, 2) if self.has_matmul else (34, 15, 20, 8, 5, 4, 9, 5)
        (self.main_type,) = self.random.choices(FLOATS + INTEGERS, weights)
        self.is_regular = self.chance(0.5)
        """Whether sizes are multiples of 8 and most arrays are dense and aligned, as fast paths want them."""
        self.has_extremes = self.chance(0.12)
        self.graph = hg.Graph(
            f"random_{seed}",
            io_data_type=self.random.choice(FLOATS) if self.chance(0.1) else None,
            intermediate_data_type=self.random.choice(FLOATS) if self.chance(0.1) else None,
        )
        self.values: dict[Tensor, Any] = {}
        self.storage: dict[Tensor, Storage] = {}
        self.results: list[_Value] = []

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def case(self) -> Case:
        x = self.first_matmul() if self.has_matmul else self.input(self.pointwise_dims(), self.main_type)
        chained = self.random.choice((0, 0, 0, 1, 1, 2)) if self.has_matmul else 0
        for _ in range(chained):
            x = self.next_matmul(self.extended(x, self.random.randint(0, 2)))
        x = self.extended(x, self.random.randint(0 if self.has_matmul else 1, 6))
        others = self.random.sample(self.results, min(len(self.results), self.random.choice((0, 0, 1, 1, 2, 3))))
        in_place: dict[Tensor, Tensor] = {}
        for value in (x, *others):
            self.output(value, in_place)
        return Case(self.seed, self.graph, [self.values[t] for t in self.graph.inputs], self.storage, in_place)

    # Sizes and layouts

    def dim(self) -> int:
        if self.is_regular:
            return 8 * self.random.randint(1, 6 * self.scale)
        if self.chance(0.15):
            return 1
        return self.random.randint(2, 48 * self.scale) | self.chance(0.7)

    def pointwise_dims(self) -> tuple[int, ...]:
        rank = self.random.choice((1, 2, 2, 3, 3, 4, 5))
        dims = [self.random.randint(1, 3) for _ in range(rank - 2)] + [self.dim() for _ in range(min(rank, 2))]
        if self.chance(0.3):
            self.random.shuffle(dims)
        return tuple(dims)

    def strides(self, dims: tuple[int, ...], *, may_repeat: bool, is_matrix: bool = False) -> tuple[int, ...]:
        rank, oddness = len(dims), 0.08 if self.is_regular else 0.25
        order = list(range(rank))
        if rank > 1 and self.chance(0.5 if is_matrix else 0.1):
            order[-2:] = order[-1], order[-2]
        if self.chance(oddness):
            self.random.shuffle(order)
        padded = list(dims)
        if self.chance(0.25):
            padded[order[-1]] += 8 if self.is_regular and self.chance(0.8) else self.random.randint(1, 5)
        step = self.random.randint(2, 3) if self.chance(oddness / 3) else 1
        strides = [step * stride for stride in layout.dense(tuple(padded), order)]
        if may_repeat and self.chance(oddness / 2):
            strides[self.random.randrange(rank)] = 0
        # The stride of an axis of size 1 means nothing, so it may be anything.
        return tuple(
            self.random.choice((0, 1, 7)) if dim == 1 and self.chance(0.3) else stride
            for dim, stride in zip(dims, strides, strict=True)
        )

    def store(self, tensor: Tensor, *, may_repeat: bool) -> Storage:
        strides = self.strides(tensor.dims, may_repeat=may_repeat) if self.chance(0.1) else tensor.strides
        misalignment = self.random.randint(1, 7) if self.chance(0.06 if self.is_regular else 0.25) else 0
        self.storage[tensor] = Storage(tensor, strides, misalignment)
        return self.storage[tensor]

    # Inputs and outputs

    def any_type(self) -> DataType:
        if self.chance(0.7):
            return self.main_type
        return self.random.choice((DataType.FLOAT, *DataType) if self.main_type.is_floating else tuple(DataType))

    def input(self, dims, data_type: DataType, *, size: float = 1.0, is_matrix: bool = False) -> _Value:
        strides = self.strides(dims, may_repeat=True, is_matrix=is_matrix)
        tensor = self.graph.tensor(dims, data_type, strides=strides, name=f"in{len(self.values)}")
        storage = self.store(tensor, may_repeat=True)
        # Through the real strides, since a stride of 0 repeats values.
        array = storage.view(storage.memory(0))
        array[...] = self.elements(dims, data_type, size)
        self.values[tensor] = array.copy()
        return _Value(tensor, size if data_type.is_floating else 4.0, frozenset([tensor]))

    def elements(self, dims, data_type: DataType, size: float) -> np.ndarray:
        if data_type is DataType.BOOLEAN:
            return self.numbers.random(dims) < 0.5
        if data_type.is_integer:
            limits = np.iinfo(data_type.numpy)
            is_full_range = self.main_type.is_integer and (self.has_extremes or self.chance(0.25))
            low, high = (limits.min, limits.max) if is_full_range else (max(limits.min, -6), 6)
            values = self.numbers.integers(low, high, dims, data_type.numpy, endpoint=True)
            extremes = [limits.min, limits.max, 0, max(limits.min, -1)]
        else:
            values = self.numbers.standard_normal(dims) * size
            if self.chance(0.15):
                values = np.round(values / size * 2) * size / 2  # ties, zeros and equal pairs
            extremes = [math.nan, math.inf, -math.inf, 0.0, -0.0, 6e4, -100.0, 1e-7, 1e-30]
        if self.has_extremes:
            for _ in range(3):
                values.flat[self.random.randrange(values.size)] = self.random.choice(extremes)
        return values.astype(data_type.numpy)

    def scalar(self) -> _Value:
        data_type = self.any_type()
        tensor = self.graph.scalar(data_type, name=f"in{len(self.values)}")
        self.values[tensor] = self.random.uniform(0.5, 2) if data_type.is_floating else self.random.randint(0, 1)
        if data_type.is_integer:
            self.values[tensor] += self.random.randint(1, 3)
        is_viewed = len(self.values) % 4 == 0
        return _Value(self.graph.reshape(tensor, [1]) if is_viewed else tensor, 2.0)

    def output(self, value: _Value, in_place: dict[Tensor, Tensor]) -> None:
        free = [
            tensor
            for tensor, storage in self.storage.items()
            if tensor in value.aligned - value.mixed
            and tensor.dims == value.dims
            and tensor not in in_place.values()
            and not layout.may_overlap_itself(tensor.dims, storage.strides)
        ]
        if free and self.chance(0.3):
            source = self.random.choice(free)
            strides = None if layout.may_overlap_itself(source.dims, source.strides) else source.strides
            tensor = self.graph.output(value.tensor, data_type=source.data_type, strides=strides)
            self.storage[tensor], in_place[tensor] = replace(self.storage[source], tensor=tensor), source
            return
        data_type = self.random.choice((*FLOATS, DataType.FLOAT, *DataType)) if self.chance(0.3) else None
        strides = self.strides(value.dims, may_repeat=False) if self.chance(0.4) else None
        self.store(self.graph.output(value.tensor, data_type=data_type, strides=strides), may_repeat=False)

    # Nodes

    def extended(self, x: _Value, count: int) -> _Value:
        for _ in range(count):
            x = self.view(x) if self.chance(0.15) else self.pointwise(x)
        return x

    def record(self, tensor: Tensor, size: float, operands: list, *, is_pointwise: bool) -> _Value:
        values = [operand for operand in operands if isinstance(operand, _Value)]
        aligned = frozenset().union(*(value.aligned for value in values))
        mixed = frozenset().union(*(value.mixed for value in values))
        value = _Value(tensor, size, aligned, mixed) if is_pointwise else _Value(tensor, size, mixed=aligned | mixed)
        self.results.append(value)
        return value

    def apply(self, mode: Mode, *operands: _Value | float, size: float, **options: Any) -> _Value:
        tensors = [operand.tensor if isinstance(operand, _Value) else operand for operand in operands]
        return self.record(self.graph.pointwise(*tensors, mode=mode, **options), size, [*operands], is_pointwise=True)

    def pointwise(self, x: _Value) -> _Value:
        modes = [mode for mode in Mode if mode.has_integer_form or x.data_type.is_floating or self.chance(0.3)]
        mode = self.random.choice(_COMMON_MODES if self.chance(0.25) else modes)
        options = {name: self.random.choice(_PARAMETERS[name]) for name in mode.defaults if self.chance(0.4)}
        if mode is Mode.GEN_INDEX:
            axis = self.random.randrange(len(x.dims))
            index = self.apply(mode, x, axis=axis, size=x.dims[axis])
            return self.apply(Mode.ADD, index, x, size=index.size + x.size)
        if self.chance(0.8 if mode is Mode.IDENTITY else 0.08):
            options["data_type"] = self.any_type() if self.chance(0.5) else self.random.choice(tuple(DataType))
        if self.chance(0.03):
            options["compute_data_type"] = self.random.choice(FLOATS)

        operands = [x] if mode.arity == 1 else self.random.sample([x, self.partner(x)], 2)
        if not mode.has_integer_form:
            operands[-1] = self.tamed(operands[-1])
        if mode in _POSITIVE_DOMAIN or (mode is Mode.DIV and x.data_type.is_floating):
            operands[-1] = self.positive(operands[-1])
        if mode is Mode.BINARY_SELECT:
            operands.append(self.mask(x, must_be_boolean=getattr(operands[0], "data_type", None) is DataType.BOOLEAN))
        sizes = [operand.size if isinstance(operand, _Value) else abs(operand) for operand in operands]
        size = math.prod(sizes) if mode in (Mode.MUL, Mode.ADD_SQUARE) else max(sizes) * (3 if mode is Mode.EXP else 1)
        result = self.apply(mode, *operands, size=1.0 if mode.is_predicate else size, **options)
        if mode.is_predicate and x.data_type is not DataType.BOOLEAN and self.chance(0.8):
            # Otherwise all that follows would see only 0 and 1.
            return self.apply(Mode.BINARY_SELECT, x, self.partner(result), result, size=x.size)
        return result

    def partner(self, x: _Value) -> _Value | float:
        """A second operand for `x`."""
        fitting = [value for value in self.results if layout.broadcast([value.dims, x.dims]) == x.dims]
        kind = self.random.random()
        if kind < 0.15:
            return self.random.choice((2, -3, 1) if not x.data_type.is_floating else (0.5, -1.25, 3, 0.1))
        if kind < 0.25:
            return self.scalar()
        if kind < 0.45 and fitting:
            return self.random.choice(fitting)
        value = self.input(self.broadcastable(x.dims), self.any_type())
        if self.chance(0.15):  # a node of its own, often smaller than the rest
            return self.apply(self.random.choice((Mode.NEG, Mode.ABS, Mode.TANH_FWD)), value, size=value.size)
        return value

    def broadcastable(self, dims: tuple[int, ...]) -> tuple[int, ...]:
        if self.chance(0.4):
            return dims
        is_small = math.prod(dims) <= 4096 * self.scale**2 and len(dims) < 5
        if is_small and self.chance(0.2):  # the other operand is stretched
            grown = tuple(self.random.randint(2, 3) if dim == 1 else dim for dim in dims)
            return grown if grown != dims else (self.random.randint(2, 3), *dims)
        return tuple(dim if self.chance(0.65) else 1 for dim in dims[self.random.randrange(len(dims)) :])

    def mask(self, x: _Value, *, must_be_boolean: bool) -> _Value:
        if self.chance(0.5):
            return self.apply(Mode.CMP_GT, x, 0, size=1.0)
        dims = tuple(dim if self.chance(0.8) else 1 for dim in x.dims)
        return self.input(dims, DataType.BOOLEAN if must_be_boolean or self.chance(0.7) else self.any_type())

    def tamed(self, x: _Value | float) -> _Value | float:
        """Of a size at which functions neither saturate nor overflow."""
        return self.apply(Mode.MUL, x, 1 / x.size, size=1.0) if isinstance(x, _Value) and x.size > 3 else x

    def positive(self, x: _Value | float) -> _Value | float:
        if not isinstance(x, _Value) or self.chance(0.1):
            return x
        return self.apply(Mode.ADD_SQUARE, 0.25, x, size=x.size**2)

    def view(self, x: _Value) -> _Value:
        if len(x.dims) > 1 and self.chance(0.5):
            tensor = self.graph.permute(x.tensor, self.random.sample(range(len(x.dims)), len(x.dims)))
        else:
            tensor = self.graph.reshape(x.tensor, self.refactored(x.dims))
        return self.record(tensor, x.size, [x], is_pointwise=False)

    def refactored(self, dims: tuple[int, ...]) -> tuple[int, ...]:
        """Other dims with as many elements: two axes merged, one split, or two cut elsewhere, as [6, 4] to [4, 6]."""
        at = self.random.randrange(len(dims))
        taken = self.random.choice((1, 2, 2)) if len(dims) < 5 else 2
        count = math.prod(dims[at : at + taken])
        divisor = self.random.choice([d for d in range(1, math.isqrt(count) + 1) if count % d == 0])
        pieces = self.random.sample([divisor, count // divisor], 2) if taken == 1 or self.chance(0.6) else [count]
        return (*dims[:at], *pieces, *dims[at + taken :])

    def first_matmul(self) -> _Value:
        batch = tuple(self.random.choice((1, 2, 3, 4, 6)) for _ in range(self.random.choice((0, 0, 0, 1, 1, 2))))
        if math.prod(batch) > 12:
            batch = batch[:1]
        dims = (*batch, self.dim(), self.dim())
        if self.chance(0.15):  # a transpose that the graph spells out
            stored = self.input((*dims[:-2], dims[-1], dims[-2]), self.main_type, is_matrix=True)
            a = self.record(stored.tensor.mT, stored.size, [stored], is_pointwise=False)
        else:
            a = self.input(dims, self.main_type, is_matrix=True)
        return self.next_matmul(self.extended(a, 1) if self.chance(0.15) else a)

    def next_matmul(self, x: _Value) -> _Value:
        """`x` times new weights, on either side."""
        if len(x.dims) == 1 or max(x.dims[-2:]) > 400 * self.scale:
            count = x.tensor.element_count
            rows = max(d for d in range(1, math.isqrt(count) + 1) if count % d == 0)
            x = self.record(self.graph.reshape(x.tensor, (rows, -1)), x.size, [x], is_pointwise=False)
        if x.data_type is DataType.BOOLEAN or (x.data_type is not self.main_type and self.chance(0.3)):
            x = self.apply(Mode.IDENTITY, x, data_type=self.main_type, size=x.size)
        is_left = self.chance(0.8)
        depth, kept = x.dims[-1:-3:-1] if is_left else x.dims[-2:]
        batch = self.weight_batch(x.dims[:-2], may_grow=x.tensor.element_count <= 2304 * self.scale**2)
        is_thin = math.prod(x.dims[:-2]) * kept > 1000 * self.scale  # keeps the result small
        width = 8 if is_thin else self.dim()
        data_type = self.main_type if self.chance(0.9) else self.random.choice(FLOATS + INTEGERS[:2])
        size = 1 / (math.sqrt(depth) * min(max(x.size, 0.1), 100))
        weights = self.input(
            (*batch, *((depth, width) if is_left else (width, depth))), data_type, size=size, is_matrix=True
        )
        a, b = (x, weights) if is_left else (weights, x)
        options = {"data_type": self.any_type()} if self.chance(0.1) else {}
        if a.data_type is b.data_type is DataType.HALF and self.chance(0.05):
            options["compute_data_type"] = DataType.HALF
        tensor = self.graph.matmul(a.tensor, b.tensor, **options)
        return self.record(tensor, math.sqrt(depth) * a.size * b.size, [a, b], is_pointwise=False)

    def weight_batch(self, batch: tuple[int, ...], *, may_grow: bool) -> tuple[int, ...]:
        """Batch dims that divide those of `batch`, or that they divide."""
        if self.chance(0.35) or math.prod(batch) > 64:
            return ()
        if not batch:
            return (self.random.randint(1, 3),) if may_grow and self.chance(0.2) else ()
        divisors = [[d for d in range(1, size + 1) if size % d == 0] + [size] for size in batch]
        if may_grow:
            divisors[-1].append(2 * batch[-1])
        return tuple(map(self.random.choice, divisors))
